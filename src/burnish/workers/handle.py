"""The driver's handles on one worker and on a group of ranks. They detect deaths and hangs."""

import pickle
import re
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from burnish import errors
from burnish.errors import BurnishError, LearnerFailed, LearnerLost, UserError, first_line
from burnish.workers.rpc import RpcCall, RpcFailure, RpcReply, Substitutes, dumps
from burnish.workers.rpc_server import ASYNC_QUEUE, MAIN_QUEUE, RPC_SERVER, Heartbeat, RpcServer

R = TypeVar("R")

_MAX_HEARTBEAT_INTERVAL = 2.0
_MIN_STARTUP_SECONDS = 60.0
_SECONDARY_ERROR = re.compile(r"Dist\w*Error|gloo|NCCL|Connection (closed|reset)", re.IGNORECASE)
"""Matches the errors that a rank raises only because another rank has died."""
_ROOT_CAUSE_SECONDS = 60
"""How long to wait, after a rank's connection error, for the failure that caused it.

Ray may take this long to notice a lost node.
"""


class Channel(Protocol):
    """The connection to one worker process. Each launcher has its own kind."""

    def send(self, queue: str, message: bytes) -> Future[bytes]:
        """Send a pickled call. The future gives the reply, and fails only if the process ends."""

    def kill(self) -> None:
        """End the process, and every process that it started."""


class WorkerError(Exception):
    """A remote call gave no result."""

    burnish_error: BurnishError | None = None
    """The `BurnishError` that the remote call raised, or None for any other kind of failure."""


class WorkerDied(WorkerError):
    """The worker's process has ended."""


class WorkerHung(WorkerError):
    """The worker made no progress, or sent no heartbeat, within the timeout."""


class WorkerRaised(WorkerError):
    """The call raised an exception. The worker itself keeps running."""

    def __init__(self, name: str, failure: RpcFailure) -> None:
        cause = failure.message.strip().partition("\n")[0]
        super().__init__(f"{name} raised {failure.kind}: {cause}\n{failure.traceback}")
        self.failure = failure
        if not failure.traceback:
            self.burnish_error = getattr(errors, failure.kind)(failure.message)


class WorkerHandle:
    """Sends calls to one worker, and polls its heartbeat in a background thread.

    The worker counts as hung once it makes no progress, or does not answer, for `timeout` seconds.
    After it has died or hung, `failure` is set, and all pending and later calls fail with that.
    """

    def __init__(
        self,
        name: str,
        channel: Channel,
        timeout: float,
        log: Callable[[int, str], None],
        substitutes: Substitutes,
    ) -> None:
        self.name = name
        self.started = False
        self.heartbeat = Heartbeat(0.0, "")
        self.failure: WorkerError | None = None
        self._channel, self._timeout, self._log = channel, timeout, log
        self._substitutes = substitutes
        self._pending: set[Future[Any]] = set()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        threading.Thread(target=self._watch, name="burnish-watch", daemon=True).start()

    def call(
        self, call: RpcCall[R], *, queue: str = MAIN_QUEUE, may_stall: bool = False
    ) -> Future[R]:
        """Send a call without waiting for it. The future fails only with a `WorkerError`.

        Calls in one `queue` run in order. Set `may_stall` for a call that can block for a long
        time without having hung, such as a download.
        """
        result: Future[R] = Future()
        result.set_running_or_notify_cancel()  # A call that has been sent cannot be canceled.
        message = dumps((call, may_stall), self._substitutes)
        with self._lock:
            if self.failure:
                result.set_exception(self.failure)
                return result
            self._pending.add(result)
        self._channel.send(queue, message).add_done_callback(partial(self._on_reply, result))
        return result

    def call_async(self, call: RpcCall[Coroutine[Any, Any, R]]) -> Future[R]:
        """Send a call of an `async` function. The worker runs such calls concurrently."""
        return cast(Future[R], self.call(call, queue=ASYNC_QUEUE))

    def kill(self) -> None:
        self._fail(WorkerDied(f"{self.name} was stopped."))
        self._channel.kill()

    def _on_reply(self, result: Future[Any], received: Future[bytes]) -> None:
        try:
            reply: RpcReply = pickle.loads(received.result())
        except BaseException as error:
            self._fail(WorkerDied(f"{self.name} died: {first_line(error).rstrip('.')}."))
            return
        self.started = True
        for level, message in reply.log_records:
            self._log(level, message)
        with self._lock:
            if result not in self._pending:
                return
            self._pending.remove(result)
        if reply.failure:
            result.set_exception(WorkerRaised(self.name, reply.failure))
        else:
            result.set_result(reply.value)

    def _fail(self, failure: WorkerError) -> None:
        with self._lock:
            self.failure = self.failure or failure
            pending, self._pending = self._pending, set()
        self._ended.set()
        for result in pending:
            result.set_exception(self.failure)

    def _watch(self) -> None:
        timeout, limit = self._timeout, f"for {self._timeout:g} s (`placement.timeout`)"
        poll = RPC_SERVER.rpc(RpcServer.heartbeat)
        while not self._ended.wait(min(timeout / 5, _MAX_HEARTBEAT_INTERVAL)):
            seconds = timeout if self.started else max(timeout, _MIN_STARTUP_SECONDS)
            try:
                self.heartbeat = self.call(poll, queue="heartbeat").result(seconds)
            except TimeoutError:
                self._fail(WorkerHung(f"{self.name} has not answered {limit}."))
            except WorkerError:
                return
            if self.heartbeat.stalled_seconds > timeout:
                self._fail(WorkerHung(f"{self.name} hung: it made no progress {limit}."))


class WorkerGroup:
    """Sends calls to all the learner's ranks at once, and reports the root cause of a failure.

    After a failure the ranks' collectives no longer match up, so every later call raises the same
    error. However, if the model is not `sharded`, a `BurnishError` leaves the rank usable.
    """

    def __init__(self, workers: Sequence[WorkerHandle], sharded: bool) -> None:
        self.workers = workers
        self.lock = threading.RLock()
        """Held during a call, so that all ranks receive their calls in the same order."""
        self._sharded = sharded
        self._fatal_error: BurnishError | None = None

    @property
    def has_failed(self) -> bool:
        """Whether an earlier call failed fatally, so that every later call raises its error."""
        return self._fatal_error is not None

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
        """Return the error to report after one of `futures` has failed.

        A fatal error is also saved, so that later calls raise it. The error is `LearnerLost`, which
        restarts the learner, only if a process or a connection was lost.
        """
        cause = self._find_root_cause(futures)
        ours = cause.burnish_error if isinstance(cause, WorkerError) else None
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
        """Return the original failure, not the connection errors that it caused on other ranks."""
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
        """Format the stack trace of every stalled rank, grouping the ranks with identical traces.

        All are shown, because a rank that waits in a collective looks like the rank that hung.
        """
        names: dict[str, list[str]] = {}
        for worker in self.workers:
            if worker.heartbeat.stack:
                names.setdefault(worker.heartbeat.stack, []).append(worker.name)
        return [f"Stack of {', '.join(who).lower()}:\n{stack}" for stack, who in names.items()]


def _is_secondary(error: BaseException) -> bool:
    if not isinstance(error, WorkerRaised) or not error.failure.traceback:
        return False
    return bool(_SECONDARY_ERROR.search(f"{error.failure.kind} {error.failure.message}"))
