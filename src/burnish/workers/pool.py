"""Starts and stops a run's worker processes.

Each worker runs in a *slot*, which is a set of reserved CPUs and GPUs. A worker that replaces a
failed one gets the same slot.
"""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

from burnish.config.schema import Config
from burnish.distributed.rendezvous import Rendezvous
from burnish.workers.handle import Channel, WorkerHandle
from burnish.workers.rpc import Substitutes

log = logging.getLogger(__name__)


class WorkerSlot(NamedTuple):
    """The name of one worker, and the resources to reserve for it."""

    name: str
    gpus: int
    """The number of GPUs to reserve. It is ignored if the run is on CPUs."""


def worker_slots_for(config: Config) -> list[WorkerSlot]:
    """List the run's workers and their GPUs: the learner's ranks, then any dedicated samplers'."""
    tensor_ranks = config.parallel.sampler_tensor
    suffixes = [f", rank {rank}" for rank in range(tensor_ranks)] if tensor_ranks > 1 else [""]
    return [
        *(WorkerSlot(f"Learner rank {n}", 1) for n in range(config.parallel.ranks)),
        *(
            WorkerSlot(f"Sampler {n}{suffix}", config.engine.gpus)
            for n in range(config.started_samplers)
            for suffix in suffixes
        ),
    ]


def assign_bundles_by_node(bundles: Sequence[object], nodes: Sequence[str]) -> list[int]:
    """Assign Ray placement group bundles to workers, so that neighboring workers share a node.

    Worker n asked for `bundles[n]`, and that bundle was reserved on `nodes[n]`. Equal bundles can
    be swapped. Neighbors communicate the most, so the nodes are filled one at a time, starting with
    the one that has the most bundles. Returns the index of each worker's bundle.
    """
    counts = Counter(nodes)
    free = sorted(range(len(nodes)), key=lambda index: (-counts[nodes[index]], nodes[index]))
    return [free.pop([bundles[index] for index in free].index(wanted)) for wanted in bundles]


class Launcher(Protocol):
    """Starts worker processes. Its constructor reserves resources for all of them, or raises."""

    device: str
    cpus: int
    """The number of CPU cores for each worker."""
    rendezvous: Rendezvous

    def open(self, slot: int) -> Channel:
        """Start the process of worker number `slot`, and return the connection to it."""

    def close(self) -> None:
        """Release the resources that were reserved for the workers."""


class WorkerPool:
    """Starts, replaces and stops a run's workers, and shows their log messages."""

    def __init__(
        self,
        launcher: Launcher,
        slots: Sequence[WorkerSlot],
        timeout: float,
        substitutes: Substitutes,
    ) -> None:
        self.launcher, self.slots = launcher, slots
        self.workers: dict[int, WorkerHandle] = {}
        self._timeout, self._substitutes = timeout, substitutes
        self._first_slot_to_log: dict[str, int] = {}
        self._lock = threading.Lock()
        self._closed = False

    def start(self, slot: int) -> WorkerHandle:
        """Start worker number `slot`, after killing any earlier worker with that number."""
        if slot in self.workers:
            self.workers[slot].kill()
        name, show = self.slots[slot].name, partial(self._log, slot)
        channel = self.launcher.open(slot)
        worker = WorkerHandle(name, channel, self._timeout, show, self._substitutes)
        with self._lock:
            self.workers[slot] = worker
            if self._closed:
                worker.kill()
        return worker

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self.workers.values():
            worker.kill()
        self.launcher.close()

    def _log(self, slot: int, level: int, message: str) -> None:
        """Relay rank 0's log messages and other workers' warnings, without duplicates."""
        shown = slot == 0 or level >= logging.WARNING
        if shown and self._first_slot_to_log.setdefault(message, slot) == slot:
            log.log(level, "%s", message)
