"""The learner's ranks as one group of workers, which are called together and fail together."""

import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from typing import Any, TypeVar

from burnish.errors import BurnishError, LearnerFailed, LearnerLost, UserError
from burnish.workers.handle import WorkerDied, WorkerError, WorkerHandle, WorkerHung, WorkerRaised
from burnish.workers.rpc import RpcCall

R = TypeVar("R")

_SECONDARY_ERROR = re.compile(r"Dist\w*Error|gloo|NCCL|Connection (closed|reset)", re.IGNORECASE)
"""Matches the errors that a rank raises only because another rank has died."""
_ROOT_CAUSE_SECONDS = 60
"""How long to wait for the original failure. Ray may take this long to notice a lost node."""


class WorkerGroup:
    """Calls all ranks at once, and reports the root cause when any of them fails.

    After a failure the ranks are out of step, so every later call raises the same error. The one
    exception is a `BurnishError` from a model that is not `sharded`, which leaves the rank usable.
    """

    def __init__(self, workers: Sequence[WorkerHandle], sharded: bool) -> None:
        self.workers = workers
        self.lock = threading.RLock()
        """Held during a call, so that all ranks receive their calls in the same order."""
        self._sharded = sharded
        self._fatal_error: BurnishError | None = None

    def call_all(self, call: RpcCall[R], *, may_stall: bool = False) -> list[R]:
        """Run the same call on every rank, and return each rank's result."""
        return self.call_per_rank([call] * len(self.workers), may_stall=may_stall)

    def call_per_rank(self, calls: Sequence[RpcCall[R]], *, may_stall: bool = False) -> list[R]:
        """Run `calls[n]` on rank n, and return each rank's result."""
        with self.lock:
            if self._fatal_error:
                raise self._fatal_error
            pairs = zip(self.workers, calls, strict=True)
            return self.wait([worker.call(call, may_stall=may_stall) for worker, call in pairs])

    def wait(self, futures: Sequence[Future[R]]) -> list[R]:
        """Return the results, or raise at the first failure, since the rest may never finish."""
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        if not any(future.exception() for future in done):
            return [future.result() for future in futures]
        raise self.record_failure(futures) from None

    def record_failure(self, futures: Sequence[Future[Any]]) -> BurnishError:
        """Return the error to report after one of `futures` has failed, and keep it if it is fatal.

        It is `LearnerLost`, which restarts the learner, only if a process or a connection was lost.
        """
        cause = self._find_root_cause(futures)
        ours = cause.as_burnish_error() if isinstance(cause, WorkerError) else None
        if ours and not self._sharded:
            return ours
        if ours:
            kind = UserError if isinstance(ours, UserError) else LearnerFailed
            self._fatal_error = kind(str(ours))
        elif isinstance(cause, WorkerHung):
            self._fatal_error = LearnerFailed("\n".join([str(cause), *self._format_stacks()]))
        else:
            lost = isinstance(cause, WorkerDied) or _is_secondary(cause)
            self._fatal_error = (LearnerLost if lost else LearnerFailed)(str(cause))
        return self._fatal_error

    def _find_root_cause(self, futures: Sequence[Future[Any]]) -> BaseException:
        """Prefer an original failure to the connection errors that it causes on other ranks."""
        deadline = time.monotonic() + _ROOT_CAUSE_SECONDS
        while True:
            unfinished = [future for future in futures if not future.done()]
            failures: list[BaseException | None] = [worker.failure for worker in self.workers]
            failures += [future.exception() for future in futures if future.done()]
            cause = min(filter(None, failures), key=_is_secondary)
            if not (_is_secondary(cause) and unfinished and time.monotonic() < deadline):
                return cause
            wait(unfinished, timeout=1, return_when=FIRST_COMPLETED)

    def _format_stacks(self) -> list[str]:
        """Show every stalled rank, since those that wait in torch.distributed look hung too."""
        names: dict[str, list[str]] = {}
        for worker in self.workers:
            if worker.heartbeat.stack:
                names.setdefault(worker.heartbeat.stack, []).append(worker.name)
        return [f"Stack of {', '.join(who).lower()}:\n{stack}" for stack, who in names.items()]


def _is_secondary(error: BaseException) -> bool:
    if not isinstance(error, WorkerRaised) or not error.failure.traceback:
        return False
    return bool(_SECONDARY_ERROR.search(f"{error.failure.kind} {error.failure.message}"))
