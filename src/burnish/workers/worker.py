"""A worker, as the loop's process sees it: calls that return futures, and a watch on its pulse."""

import pickle
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from burnish.errors import first_line
from burnish.workers.messages import Heartbeat, RpcCall, RpcFailure, RpcReply, dumps
from burnish.workers.rpc_server import MAIN

_LONGEST_BEAT = 2.0
_LEAST_TO_START = 60.0


class Channel(Protocol):
    def send(self, lane: str, call: bytes) -> Future[bytes]:
        """The future fails only if the process is gone."""

    def kill(self) -> None:
        """End the process, and all that it started."""


class WorkerError(Exception):
    pass


class WorkerDied(WorkerError):
    pass


class WorkerHung(WorkerError):
    pass


class WorkerRaised(WorkerError):
    """The call failed. The worker itself goes on."""

    def __init__(self, name: str, failure: RpcFailure) -> None:
        cause = failure.message.strip().partition("\n")[0]
        super().__init__(f"{name} raised {failure.kind}: {cause}\n{failure.traceback}")
        self.failure = failure


class WorkerHandle:
    def __init__(
        self,
        name: str,
        channel: Channel,
        seconds: float,
        log: Callable[[int, str], None],
        stand_ins: Mapping[int, str],
    ) -> None:
        """It has hung once it stands still, or gives no answer, for `seconds`."""
        self.name = name
        self.started = False
        self.pulse = Heartbeat(0.0, "")
        self.failure: WorkerError | None = None
        self._channel, self._seconds, self._log, self._stand_ins = channel, seconds, log, stand_ins
        self._waiting: set[Future[Any]] = set()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        threading.Thread(target=self._watch, name="burnish-watch", daemon=True).start()

    def call(
        self,
        target: str,
        *arguments: Any,
        lane: str = MAIN,
        keep: str | None = None,
        patient: bool = False,
    ) -> Future[Any]:
        """See `RpcCall`. The future fails only with a `WorkerError`."""
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()  # a call that has been sent cannot be canceled
        message = dumps(RpcCall(target, arguments, keep, patient), self._stand_ins)
        with self._lock:
            if self.failure:
                result.set_exception(self.failure)
                return result
            self._waiting.add(result)
        self._channel.send(lane, message).add_done_callback(partial(self._answer, result))
        return result

    def kill(self) -> None:
        self._fail(WorkerDied(f"{self.name} was stopped."))
        self._channel.kill()

    def _answer(self, result: Future[Any], answered: Future[bytes]) -> None:
        try:
            reply: RpcReply = pickle.loads(answered.result())
        except BaseException as error:
            self._fail(WorkerDied(f"{self.name} is gone: {first_line(error).rstrip('.')}."))
            return
        self.started = True
        for level, message in reply.logged:
            self._log(level, message)
        with self._lock:
            if result not in self._waiting:
                return
            self._waiting.remove(result)
        if reply.failure:
            result.set_exception(WorkerRaised(self.name, reply.failure))
        else:
            result.set_result(reply.value)

    def _fail(self, failure: WorkerError) -> None:
        with self._lock:
            self.failure = self.failure or failure
            waiting, self._waiting = self._waiting, set()
        self._ended.set()
        for result in waiting:
            result.set_exception(self.failure)

    def _watch(self) -> None:
        seconds, limit = self._seconds, f"for {self._seconds:g} s (`placement.timeout`)"
        while not self._ended.wait(min(seconds / 5, _LONGEST_BEAT)):
            patience = seconds if self.started else max(seconds, _LEAST_TO_START)
            try:
                self.pulse = self.call("host.pulse", lane="pulse").result(patience)
            except TimeoutError:
                self._fail(WorkerHung(f"{self.name} has not answered {limit}."))
            except WorkerError:
                return
            if self.pulse.still > seconds:
                self._fail(WorkerHung(f"{self.name} has stood still {limit}."))
