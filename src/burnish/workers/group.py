"""The learner's ranks, which are called together and fail together."""

import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from typing import Any

from burnish.errors import BurnishError, LearnerFailed, LearnerLost, UserError
from burnish.workers.worker import WorkerDied, WorkerHandle, WorkerHung, WorkerRaised

_KNOCK_ON = re.compile(r"Dist\w*Error|gloo|NCCL|Connection (closed|reset)", re.IGNORECASE)
"""What a rank raises because another has gone."""
_CAUSE_SECONDS = 60
"""How long Ray may take to notice a lost node."""


class WorkerGroup:
    def __init__(self, workers: Sequence[WorkerHandle], sharded: bool) -> None:
        self.workers = workers
        self.lock = threading.RLock()
        """Held over a call, so that all ranks get their calls in one order."""
        self._sharded = sharded
        self._broken: BurnishError | None = None

    def each(self, target: str, *arguments: Any, **options: Any) -> list[Any]:
        """Every rank's result of one call."""
        return self.map(target, [arguments] * len(self.workers), **options)

    def map(self, target: str, arguments: Sequence[Sequence[Any]], **options: Any) -> list[Any]:
        """The same, with its own arguments for each rank."""
        with self.lock:
            if self._broken:
                raise self._broken
            pairs = zip(self.workers, arguments, strict=True)
            return self.wait([worker.call(target, *own, **options) for worker, own in pairs])

    def wait(self, calls: Sequence[Future[Any]]) -> list[Any]:
        """At the first failure this stops waiting: the others may be waiting for that rank."""
        done, _ = wait(calls, return_when=FIRST_EXCEPTION)
        if not any(call.exception() for call in done):
            return [call.result() for call in calls]
        raise self.failure(calls) from None

    def failure(self, calls: Sequence[Future[Any]]) -> BurnishError:
        """What to report, given that one of `calls` has failed."""
        cause = self._cause(calls)
        ours = cause.failure.as_ours() if isinstance(cause, WorkerRaised) else None
        if ours and not self._sharded:
            return ours
        if ours:
            self._broken = (UserError if isinstance(ours, UserError) else LearnerFailed)(str(ours))
        elif isinstance(cause, WorkerHung):
            self._broken = LearnerFailed("\n".join([str(cause), *self._stacks()]))
        else:
            lost = isinstance(cause, WorkerDied) or _is_knock_on(cause)
            self._broken = (LearnerLost if lost else LearnerFailed)(str(cause))
        return self._broken

    def _cause(self, calls: Sequence[Future[Any]]) -> BaseException:
        deadline = time.monotonic() + _CAUSE_SECONDS
        while True:
            unfinished = [call for call in calls if not call.done()]
            failures = [worker.failure for worker in self.workers]
            failures += [call.exception() for call in calls if call.done()]  # type: ignore[misc]
            cause = min(filter(None, failures), key=_is_knock_on)
            if not (_is_knock_on(cause) and unfinished and time.monotonic() < deadline):
                return cause
            wait(unfinished, timeout=1, return_when=FIRST_COMPLETED)

    def _stacks(self) -> list[str]:
        """Ranks that wait for the one that hung stand still too. They are in torch.distributed."""
        names: dict[str, list[str]] = {}
        for worker in self.workers:
            if worker.pulse.stack:
                names.setdefault(worker.pulse.stack, []).append(worker.name)
        return [f"Where {', '.join(who).lower()} stood:\n{stack}" for stack, who in names.items()]


def _is_knock_on(error: BaseException) -> bool:
    if not isinstance(error, WorkerRaised) or not error.failure.traceback:
        return False
    return bool(_KNOCK_ON.search(f"{error.failure.kind} {error.failure.message}"))
