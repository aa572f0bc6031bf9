"""A pool of processes that grade, each under a time limit."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

from burnish.errors import BurnishError, first_line
from burnish.plugins import shipping
from burnish.plugins.clock import Clock
from burnish.plugins.serialization import serialize_function
from burnish.rewards.reward_function import RewardFunction
from burnish.rewards.worker import GradingRequest, NeedsMainProcess, RewardSpec
from burnish.types import Grade, RewardInput

_START = (
    "import json, sys; sys.path[:], *given = json.loads(sys.argv.pop()); "
    "from burnish.rewards.worker import serve; serve(*given)"
)
_PATIENCE = 1.0
"""Seconds between looks at a worker. Its connection outlives it, if a reward has forked."""


class ProcessEnded(NamedTuple):
    """The process that had an order is gone."""

    status: int | None
    """None if it was killed, because its time ran out."""


Outcome = list[Grade] | NeedsMainProcess | ProcessEnded


class _Died(Exception):
    pass


class _Worker:
    """In a session of its own: Ctrl-C does not reach it, and what it starts is killed with it."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            given = json.dumps([list(map(str, sys.path)), theirs.fileno(), os.getpid()])
            self._process = subprocess.Popen(
                [sys.executable, "-uPc", _START, given],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is for results
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self._known: set[int] = set()
        self._killed = False

    def ask(self, order: GradingRequest, seconds: float) -> list[Grade] | NeedsMainProcess:
        """Raises `TimeoutError` or `_Died`, after which the worker is of no more use."""
        clock = Clock(seconds)
        try:
            if not self._known:
                self.connection.send(shipping.received)
            self.connection.send(order._replace(recipe=None) if order.key in self._known else order)
            self._known.add(order.key)
            while True:
                wait = min(max(clock.left, 0), _PATIENCE) if clock.running else _PATIENCE
                if self.connection.poll(wait):
                    reply = self.connection.recv()
                    if not isinstance(reply, bool):
                        return reply
                    clock.run(reply)
                elif self._process.poll() is not None:
                    raise _Died
                elif clock.running and clock.left <= 0:
                    break
        except (EOFError, OSError):
            raise _Died from None
        raise TimeoutError

    def kill(self) -> int:
        """Returns its exit status."""
        if not self._killed:
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


class GradingBackend(Protocol):
    """Where orders are carried out. Each thread that calls is served by a process of its own."""

    def grade(self, order: GradingRequest) -> Outcome: ...

    def close(self) -> None:
        """This ends any call that is under way."""


class LocalGradingProcesses:
    """On this machine. They start when there is work for them."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._by_thread: dict[int, _Worker] = {}
        self._lock = threading.Lock()
        self._closed = False

    def grade(self, order: GradingRequest) -> Outcome:
        worker = self._worker()
        try:
            return worker.ask(order, self._seconds)
        except (TimeoutError, _Died) as error:
            with self._lock:
                del self._by_thread[threading.get_ident()]
                status = worker.kill()
            return ProcessEnded(None if isinstance(error, TimeoutError) else status)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._by_thread.values():
                worker.kill()

    def _worker(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise BurnishError("Grading has stopped.")
            if threading.get_ident() not in self._by_thread:
                self._by_thread[threading.get_ident()] = _Worker()
            return self._by_thread[threading.get_ident()]


def grade_here(order: GradingRequest, seconds: float) -> Outcome:
    """For an order from another machine. The processes end when this one does."""
    return _processes(seconds).grade(order)


_processes = cache(LocalGradingProcesses)


class GradingPool:
    """So many calls of rewards at once, with a thread to attend to each."""

    def __init__(self, count: int, graders: GradingBackend) -> None:
        self._graders = graders
        self._threads = ThreadPoolExecutor(count, "burnish-grading")
        self._recipes: dict[RewardFunction, RewardSpec | NeedsMainProcess] = {}

    def submit(
        self, reward: RewardFunction, attempts: Sequence[RewardInput]
    ) -> Future[list[Grade] | NeedsMainProcess]:
        """A grade that ran out of time has `timed_out` and no reward."""
        if reward not in self._recipes:
            try:
                parcel = serialize_function(reward.function) if reward.is_given else None
                self._recipes[reward] = RewardSpec(reward.config, parcel)
            except Exception as error:
                self._recipes[reward] = NeedsMainProcess(
                    f"it cannot be copied ({first_line(error)})"
                )
        return self._threads.submit(self._grade, reward, attempts)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._graders.close()
        self._threads.shutdown()

    def _grade(
        self, reward: RewardFunction, attempts: Sequence[RewardInput]
    ) -> list[Grade] | NeedsMainProcess:
        recipe = self._recipes[reward]
        if isinstance(recipe, NeedsMainProcess):
            return recipe
        result = self._graders.grade(GradingRequest(id(reward), recipe, attempts))
        if isinstance(result, NeedsMainProcess):
            self._recipes[reward] = result
        if not isinstance(result, ProcessEnded):
            return result
        if len(attempts) > 1:  # only the response that is to blame should pay
            singly = [self._grade(reward, [attempt]) for attempt in attempts]
            unsuited = next((r for r in singly if isinstance(r, NeedsMainProcess)), None)
            return unsuited or [grades[0] for grades in singly if isinstance(grades, list)]
        if result.status is None:
            return [Grade(None, timed_out=True)]
        return reward.broken(f"ended its process, with status {result.status}", attempts)
