"""A thread for one episode, so that its environment may block, and can be given up on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from burnish.plugins.clock import Clock, on_the_clock

T = TypeVar("T")

_PATIENCE = 0.1
"""Seconds between looks at a clock that is not running."""


class OutOfTime(Exception):
    pass


class EpisodeThread:
    """All its calls share `seconds`. It is a daemon, since a thread that hangs cannot be killed."""

    def __init__(self, seconds: float) -> None:
        self._clock = Clock(seconds)
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="burnish-episode", daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def wait_for(self, future: Future[Any]) -> None:
        """Raises `OutOfTime` by the time that the calls took, whenever this is asked."""
        while not future.done() and self._clock.left > 0:
            wait([future], min(self._clock.left, _PATIENCE))
        if self._clock.left <= 0:
            raise OutOfTime

    def stop(self) -> None:
        """After the calls that it has been given."""
        self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                with on_the_clock(self._clock.run):
                    result = call()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
