"""A run's workers, each in a seat that stays when its worker is replaced."""

import logging
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from burnish.config.schema import Config
from burnish.distributed.rendezvous import Rendezvous
from burnish.workers.worker import Channel, WorkerHandle

log = logging.getLogger(__name__)


class WorkerSlot(NamedTuple):
    name: str
    gpus: int
    """If the run is on GPUs."""


def worker_slots_for(config: Config) -> list[WorkerSlot]:
    """The learner's ranks, then any samplers that Burnish starts on devices of their own."""
    samplers = config.started_samplers
    peers = config.parallel.sampler_tensor
    parts = [f", rank {rank}" for rank in range(peers)] if peers > 1 else [""]
    return [
        *(WorkerSlot(f"Learner rank {n}", 1) for n in range(config.parallel.ranks)),
        *(
            WorkerSlot(f"Sampler {n}{x}", config.engine.gpus)
            for n in range(samplers)
            for x in parts
        ),
    ]


def by_node(wants: Sequence[object], nodes: Sequence[str]) -> list[int]:
    """Which place each seat takes, where place n meets `wants[n]` on `nodes[n]`.

    Neighbouring seats talk the most, so they get places on one node, the fullest node first.
    """
    crowds = Counter(nodes)
    free = sorted(range(len(nodes)), key=lambda place: (-crowds[nodes[place]], nodes[place]))
    return [free.pop([wants[place] for place in free].index(want)) for want in wants]


def environment_for(cpus: int) -> dict[str, str]:
    """What must be set before a worker starts."""
    # A model's work is not on the main thread, and the allocator's settings hold for one arena.
    return {"OMP_NUM_THREADS": str(cpus), "MALLOC_ARENA_MAX": "1"}


class Launcher(Protocol):
    """Where seats are. Making one reserves them, or says why it cannot."""

    device: str
    cpus: int
    """For each seat."""
    meeting: Rendezvous

    def open(self, seat: int) -> Channel:
        """Start a process there."""

    def close(self) -> None: ...


class WorkerPool:
    def __init__(
        self,
        pool: Launcher,
        seats: Sequence[WorkerSlot],
        seconds: float,
        stand_ins: Mapping[int, str],
    ) -> None:
        self.pool, self.seats = pool, seats
        self.workers: dict[int, WorkerHandle] = {}
        self._seconds, self._stand_ins = seconds, stand_ins
        self._warned_by: dict[str, int] = {}
        self._lock = threading.Lock()
        self._closed = False

    def start(self, seat: int) -> WorkerHandle:
        """In place of any that is there."""
        if seat in self.workers:
            self.workers[seat].kill()
        name, channel = self.seats[seat].name, self.pool.open(seat)
        worker = WorkerHandle(
            name, channel, self._seconds, partial(self._log, seat), self._stand_ins
        )
        with self._lock:
            self.workers[seat] = worker
            if self._closed:
                worker.kill()
        return worker

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self.workers.values():
            worker.kill()
        self.pool.close()

    def _log(self, seat: int, level: int, message: str) -> None:
        """The first rank speaks for all, and a warning that many give is shown once."""
        heard = seat == 0 or level >= logging.WARNING
        if heard and self._warned_by.setdefault(message, seat) == seat:
            log.log(level, "%s", message)
