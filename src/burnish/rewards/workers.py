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
from multiprocessing.connection import Connection

from burnish.errors import BurnishError, first_line
from burnish.plugins.clock import Clock
from burnish.rewards.calling import Reward
from burnish.rewards.parcels import wrap
from burnish.rewards.worker import Order, Recipe, Unsuited
from burnish.types import Attempt, Grade

_START = (
    "import json, sys; sys.path[:], *given = json.loads(sys.argv.pop()); "
    "from burnish.rewards.worker import serve; serve(*given)"
)
_PATIENCE = 1.0
"""Seconds between looks at a worker. Its connection outlives it, if a reward has forked."""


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

    def ask(self, order: Order, seconds: float) -> list[Grade] | Unsuited:
        """Raises `TimeoutError` or `_Died`, after which the worker is of no more use."""
        clock = Clock(seconds)
        try:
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


class Workers:
    """A thread attends to each. They start when there is work for them."""

    def __init__(self, count: int, seconds: float) -> None:
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(count, "burnish-grading")
        self._by_thread: dict[int, _Worker] = {}
        self._recipes: dict[Reward, Recipe | Unsuited] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, reward: Reward, attempts: Sequence[Attempt]) -> Future[list[Grade] | Unsuited]:
        """A grade that ran out of time has `timed_out` and no reward."""
        if reward not in self._recipes:
            try:
                parcel = wrap(reward.function) if reward.is_given else None
                self._recipes[reward] = Recipe(reward.config, parcel)
            except Exception as error:
                self._recipes[reward] = Unsuited(f"it cannot be copied ({first_line(error)})")
        return self._threads.submit(self._grade, reward, attempts)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            workers = list(self._by_thread.values())
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()
        self._threads.shutdown()
        for worker in workers:
            worker.connection.close()

    def _grade(self, reward: Reward, attempts: Sequence[Attempt]) -> list[Grade] | Unsuited:
        recipe = self._recipes[reward]
        if isinstance(recipe, Unsuited):
            return recipe
        worker = self._worker()
        try:
            result = worker.ask(Order(id(reward), recipe, attempts), self._seconds)
        except (TimeoutError, _Died) as error:
            status = self._retire(worker)
            if len(attempts) > 1:  # only the response that is to blame should pay
                singly = [self._grade(reward, [attempt]) for attempt in attempts]
                unsuited = next((r for r in singly if isinstance(r, Unsuited)), None)
                return unsuited or [grades[0] for grades in singly if isinstance(grades, list)]
            if isinstance(error, TimeoutError):
                return [Grade(None, timed_out=True)]
            return reward.broken(f"ended its process, with status {status}", attempts)
        if isinstance(result, Unsuited):
            self._recipes[reward] = result
        return result

    def _worker(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise BurnishError("Grading has stopped.")
            if threading.get_ident() not in self._by_thread:
                self._by_thread[threading.get_ident()] = _Worker()
            return self._by_thread[threading.get_ident()]

    def _retire(self, worker: _Worker) -> int:
        with self._lock:
            del self._by_thread[threading.get_ident()]
            status = worker.kill()
        worker.connection.close()
        return status
