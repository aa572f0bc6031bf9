"""A pool of worker processes that run reward functions under a time limit."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

from burnish.child_process import ChildProcess
from burnish.config.fields import RewardConfig
from burnish.errors import BurnishError, first_line
from burnish.plugins import finding
from burnish.plugins.awaiting import Clock, await_if_needed, track_timeout
from burnish.plugins.serialization import SerializedFunction, serialize_function
from burnish.rewards.reward_function import RewardFunction
from burnish.types import Grade, RewardInput

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 1.0
"""How often to check that a worker is alive. Waiting for its socket to close is not enough, because
a process that the reward forked keeps the socket open."""


class RewardSpec(NamedTuple):
    """What a worker needs to load a reward."""

    config: RewardConfig
    serialized: bytes | None
    """The pickled function, if it was passed as an object and cannot be imported by name."""


class GradingRequest(NamedTuple):
    """A request to a worker to call one reward once."""

    key: int
    """Identifies the reward, which the worker loads only once."""
    spec: RewardSpec | None
    """How to load the reward. It is sent only with a worker's first request for `key`."""
    inputs: Sequence[RewardInput]


class NeedsMainProcess(NamedTuple):
    """A result which says that a reward must run in the training process, and not in a worker."""

    reason: str


class ProcessEnded(NamedTuple):
    """The result of a request whose worker process died or was killed."""

    status: int | None
    """The exit status, or None if the process was killed for exceeding the time limit."""


_Reply = list[Grade] | NeedsMainProcess
Outcome = _Reply | ProcessEnded


class GradingBackend(Protocol):
    """Runs grading requests, locally or on a cluster. Each calling thread gets its own process."""

    def grade(self, request: GradingRequest) -> Outcome:
        """Run one request, and block until it finishes, times out or crashes."""

    def close(self) -> None:
        """Stop grading. This also ends any call in progress."""


class GradingPool:
    """Runs up to `count` reward calls at once on a `GradingBackend`, with one thread per call."""

    def __init__(self, count: int, backend: GradingBackend) -> None:
        self._backend = backend
        self._threads = ThreadPoolExecutor(count, "burnish-grading")
        self._specs: dict[RewardFunction, RewardSpec | NeedsMainProcess] = {}

    def submit(self, reward: RewardFunction, inputs: Sequence[RewardInput]) -> Future[_Reply]:
        """Queue one call of a reward. A call that times out gives `timed_out` and no reward."""
        if reward not in self._specs:
            try:
                serialized = serialize_function(reward.function) if reward.is_given else None
                self._specs[reward] = RewardSpec(reward.config, serialized)
            except Exception as error:
                self._specs[reward] = NeedsMainProcess(f"it cannot be copied ({first_line(error)})")
        return self._threads.submit(self._grade, reward, inputs)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._backend.close()
        self._threads.shutdown()

    def _grade(self, reward: RewardFunction, inputs: Sequence[RewardInput]) -> _Reply:
        spec = self._specs[reward]
        if isinstance(spec, NeedsMainProcess):
            return spec
        result = self._backend.grade(GradingRequest(id(reward), spec, inputs))
        if isinstance(result, NeedsMainProcess):
            self._specs[reward] = result
        if not isinstance(result, ProcessEnded):
            return result
        # Retry a batch one response at a time, so that only the one at fault is penalized.
        if len(inputs) > 1:
            retried = [self._grade(reward, [item]) for item in inputs]
            needs_main = next((r for r in retried if isinstance(r, NeedsMainProcess)), None)
            return needs_main or [grades[0] for grades in retried if isinstance(grades, list)]
        if result.status is None:
            return [Grade(None, timed_out=True)]
        return reward.failed_grades(f"ended its process, with status {result.status}", inputs)


class LocalGradingProcesses:
    """A `GradingBackend` whose processes run on this machine, and start on first use."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._by_thread: dict[int, _RewardWorker] = {}
        self._lock = threading.Lock()
        self._closed = False

    def grade(self, request: GradingRequest) -> Outcome:
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise BurnishError("Grading has stopped.")
            worker = self._by_thread[thread] = self._by_thread.get(thread) or _RewardWorker()
        try:
            return worker.call(request, self._seconds)
        except (EOFError, OSError) as error:  # A `TimeoutError` is an `OSError`.
            with self._lock:
                status = self._by_thread.pop(thread).kill()
            return ProcessEnded(None if isinstance(error, TimeoutError) else status)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._by_thread.values():
                worker.kill()


_shared_processes = cache(LocalGradingProcesses)


def grade_here(request: GradingRequest, seconds: float) -> Outcome:
    """Grade a request from another machine in a local worker, which exits with this process."""
    return _shared_processes(seconds).grade(request)


class _RewardWorker(ChildProcess):
    """The parent's handle on one worker process."""

    def __init__(self) -> None:
        super().__init__(_serve)
        self._loaded_keys: set[int] = set()

    def call(self, request: GradingRequest, seconds: float) -> _Reply:
        """Send a request and wait for the reply. After any error, the worker must be killed."""
        if not self._loaded_keys:
            self.connection.send((os.getpid(), finding.received_sources))
        is_loaded = request.key in self._loaded_keys
        self.connection.send(request._replace(spec=None) if is_loaded else request)
        self._loaded_keys.add(request.key)
        clock = Clock(seconds)
        while True:
            wait = min(max(clock.left, 0), _POLL_SECONDS) if clock.running else _POLL_SECONDS
            if self.connection.poll(wait):
                reply = self.connection.recv()
                if not isinstance(reply, bool):
                    return reply
                clock.run(reply)
            elif not self.is_running():
                raise EOFError
            elif clock.running and clock.left <= 0:
                raise TimeoutError


def _serve(connection: Connection) -> None:
    """In a worker, answer grading requests until the connection closes or the parent exits.

    The worker sends True to start the parent's timeout clock and False to stop it, and then sends
    the request's result.
    """
    # Have the kernel kill this process with its parent. A watchdog thread could not do that while
    # a reward holds the GIL.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(EOFError):
        parent, user_code = connection.recv()
        if os.getppid() != parent:  # It exited before `prctl` took effect.
            return
        finding.receive(user_code)
        loaded = {}
        while True:
            key, spec, inputs = connection.recv()
            if spec:
                loaded[key] = _load(spec)
            if isinstance(found := loaded[key], NeedsMainProcess):
                connection.send(found)
                continue
            reward, serialized = found
            with track_timeout(connection.send):
                reply = await_if_needed(reward.grade(inputs))
            if serialized and serialized.changed():
                reply = NeedsMainProcess("it keeps state from call to call")
            connection.send(reply)


def _load(spec: RewardSpec) -> tuple[RewardFunction, SerializedFunction | None] | NeedsMainProcess:
    try:
        serialized = SerializedFunction(spec.serialized) if spec.serialized else None
        given = {spec.config.name: serialized.function} if serialized else {}
        return RewardFunction(spec.config, given), serialized
    except Exception as error:
        return NeedsMainProcess(f"a worker cannot load it ({first_line(error)})")
