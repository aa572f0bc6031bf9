"""Starts workers as local processes. They communicate over socket pairs and the loopback."""

import os
import signal
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, count, pairwise
from tempfile import TemporaryDirectory

import torch

from burnish.child_process import ChildProcess
from burnish.config.schema import Config
from burnish.distributed.rendezvous import LOOPBACK_INTERFACES, Rendezvous
from burnish.errors import UserError
from burnish.model.device import choose_device
from burnish.plugins.awaiting import count_cpu_cores
from burnish.workers.node import environment_for_cpus, environment_for_gpus, visible_gpus
from burnish.workers.pool import WorkerSlot
from burnish.workers.rpc_server import serve_parent


class _ProcessChannel:
    """The RPC connection to a child process. Calls are numbered, as replies come in any order."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._process = ChildProcess(serve_parent, environment)
        self._numbers = count()
        self._pending: dict[int, Future[bytes]] = {}
        # Sending to a frozen process blocks, so it happens on a separate thread.
        self._outbox = ThreadPoolExecutor(1, "burnish-sending")
        self._lock = threading.Lock()
        self._exit_reason: str | None = None
        threading.Thread(target=self._receive, name="burnish-receiving", daemon=True).start()

    def send(self, queue: str, message: bytes) -> Future[bytes]:
        future: Future[bytes] = Future()
        with self._lock:
            if self._exit_reason:
                future.set_exception(EOFError(self._exit_reason))
            else:
                self._pending[number := next(self._numbers)] = future
                self._outbox.submit(self._process.connection.send, (number, queue, message))
        return future

    def kill(self) -> None:
        with self._lock:
            if not self._exit_reason:
                status = self._process.kill()
                self._exit_reason = f"its process ended with status {status}"
                if status < 0:
                    self._exit_reason = f"its process got the signal {signal.Signals(-status).name}"
                self._outbox.shutdown(wait=False, cancel_futures=True)

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, reply = self._process.connection.recv()
                self._pending.pop(number).set_result(reply)
        self.kill()
        for future in self._pending.values():
            future.set_exception(EOFError(self._exit_reason))


class LocalLauncher:
    """Starts workers as child processes, and divides this machine's cores and GPUs among them."""

    def __init__(self, config: Config, slots: Sequence[WorkerSlot]) -> None:
        self.device = choose_device(config.run.device).type
        self.cpus = config.placement.cpus or max(1, count_cpu_cores() // len(slots))
        self._gpus = _assign_gpus(slots) if self.device == "cuda" else [""] * len(slots)
        self._folder = TemporaryDirectory(prefix="burnish-")
        # This timeout is longer than the heartbeat's, so that the heartbeat's clearer error comes
        # first.
        self.rendezvous = Rendezvous(
            f"{self._folder.name}/store", None, 2 * config.placement.timeout + 30
        )

    def open(self, slot: int) -> _ProcessChannel:
        own = environment_for_cpus(self.cpus) | environment_for_gpus(self._gpus[slot])
        return _ProcessChannel({**os.environ, **LOOPBACK_INTERFACES, **own})

    def close(self) -> None:
        self._folder.cleanup()


def _assign_gpus(slots: Sequence[WorkerSlot]) -> list[str]:
    """Assign separate GPUs to each worker. Returns a comma-separated list for each."""
    found, offsets = torch.cuda.device_count(), [0, *accumulate(slot.gpus for slot in slots)]
    if offsets[-1] > found:
        raise UserError(
            f"The learner's ranks and the samplers need {offsets[-1]} GPUs, and there are {found}. "
            "Use fewer ranks in `parallel`; or let the samplers share the learner's GPUs, with "
            "rollout.max_lag=0 and placement.samplers=null; or use a cluster with `placement.ray`."
        )
    visible = visible_gpus()
    names = visible.split(",") if visible else list(map(str, range(found)))
    return [",".join(names[start:stop]) for start, stop in pairwise(offsets)]
