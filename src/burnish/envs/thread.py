"""A thread for each episode, so that its environment can block and can be abandoned on timeout."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from burnish.plugins.clock import Clock, track_timeout

T = TypeVar("T")

_POLL_SECONDS = 0.1
"""How often to check the episode's clock, which may be paused."""


class EpisodeTimeout(Exception):
    """The episode's calls have used up their time limit."""


class EpisodeThread:
    """Runs one episode's calls in order, with a time limit of `seconds` for all of them together.

    It is a daemon thread, because a thread that hangs cannot be killed.
    """

    def __init__(self, seconds: float) -> None:
        self._clock = Clock(seconds)
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="burnish-episode", daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def wait_for(self, future: Future[Any]) -> None:
        """Wait for a call. Raises `EpisodeTimeout` if the calls have exceeded the time limit.

        Only the time that the calls took counts, so it does not matter when this is called.
        """
        while not future.done() and self._clock.left > 0:
            wait([future], min(self._clock.left, _POLL_SECONDS))
        if self._clock.left <= 0:
            raise EpisodeTimeout

    def stop(self) -> None:
        """End the thread after the calls that have already been submitted."""
        self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                with track_timeout(self._clock.run):
                    result = call()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
