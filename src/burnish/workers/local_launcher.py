"""Workers as processes on this machine. They talk over socket pairs and the loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, count, pairwise
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory

import torch

from burnish.config.schema import Config
from burnish.distributed.rendezvous import LOOPBACK_INTERFACES, Rendezvous
from burnish.errors import UserError
from burnish.model.device import choose_device
from burnish.plugins.clock import cores
from burnish.workers import gpus
from burnish.workers.pool import WorkerSlot, environment_for

_START = (
    "import json, sys; sys.path[:], descriptor = json.loads(sys.argv.pop()); "
    "from burnish.workers.local_main import serve; serve(descriptor)"
)


def spawn(theirs: socket.socket, environment: Mapping[str, str]) -> tuple[int, Callable[[], int]]:
    """Its process id, and what waits for its exit status.

    It leads a session: Ctrl-C does not reach it, and what it starts can be killed with it.
    """
    process = subprocess.Popen(
        [sys.executable, "-uPc", _START, json.dumps([list(map(str, sys.path)), theirs.fileno()])],
        stdin=subprocess.DEVNULL,
        stdout=2,  # standard output is for results
        pass_fds=[theirs.fileno()],
        env=environment,
        start_new_session=True,
    )
    return process.pid, process.wait


class _Process:
    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._pid, self._wait = spawn(theirs, environment)
        self._connection = Connection(ours.detach())
        self._numbers = count()
        self._waiting: dict[int, Future[bytes]] = {}
        self._outbox = ThreadPoolExecutor(1, "burnish-sending")  # a stopped process takes nothing
        self._lock = threading.Lock()
        self._end: str | None = None
        threading.Thread(target=self._listen, name="burnish-listening", daemon=True).start()

    def send(self, lane: str, call: bytes) -> Future[bytes]:
        answer: Future[bytes] = Future()
        with self._lock:
            if self._end:
                answer.set_exception(EOFError(self._end))
            else:
                self._waiting[number := next(self._numbers)] = answer
                self._outbox.submit(self._connection.send, (number, lane, call))
        return answer

    def kill(self) -> None:
        with self._lock:
            if not self._end:
                for kill in (os.killpg, os.kill):  # it may not lead its session yet
                    with suppress(ProcessLookupError, PermissionError):
                        kill(self._pid, signal.SIGKILL)
                status = self._wait()
                self._end = f"its process ended with status {status}"
                if status < 0:
                    self._end = f"its process got the signal {signal.Signals(-status).name}"
                self._outbox.shutdown(wait=False, cancel_futures=True)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, reply = self._connection.recv()
                self._waiting.pop(number).set_result(reply)
        self.kill()
        for answer in self._waiting.values():
            answer.set_exception(EOFError(self._end))


class LocalLauncher:
    def __init__(self, config: Config, seats: Sequence[WorkerSlot]) -> None:
        self.device = choose_device(config.run.device).type
        self.cpus = config.placement.cpus or max(1, cores() // len(seats))
        self._gpus = _gpus_for(seats) if self.device == "cuda" else [""] * len(seats)
        self._folder = TemporaryDirectory(prefix="burnish-")
        # Longer than the watch on each worker, whose report says more.
        self.meeting = Rendezvous(
            f"{self._folder.name}/store", None, 2 * config.placement.timeout + 30
        )

    def open(self, seat: int) -> _Process:
        own = {**environment_for(self.cpus), **gpus.assigning(self._gpus[seat])}
        return _Process({**os.environ, **LOOPBACK_INTERFACES, **own})

    def close(self) -> None:
        self._folder.cleanup()


def _gpus_for(seats: Sequence[WorkerSlot]) -> list[str]:
    found, edges = torch.cuda.device_count(), [0, *accumulate(seat.gpus for seat in seats)]
    if edges[-1] > found:
        raise UserError(
            f"The learner's ranks and the samplers need {edges[-1]} GPUs, and there are {found}. "
            "Ask for fewer in `parallel`; or let them share, with rollout.max_lag=0 and "
            "placement.samplers=null; or attach to a cluster with `placement.ray`."
        )
    named = gpus.visible()
    names = named.split(",") if named else list(map(str, range(found)))
    return [",".join(names[start:stop]) for start, stop in pairwise(edges)]
