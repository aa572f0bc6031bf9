"""Timeouts that count only a call's own work, and not time in a queue or in a slow import."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_thread = threading.local()


class Clock:
    """A countdown timer that can be paused. It starts paused, and any thread may read it."""

    def __init__(self, seconds: float) -> None:
        self._state: tuple[float, float | None] = (seconds, None)

    def run(self, running: bool) -> None:
        """Start or pause the countdown."""
        self._state = (self.left, time.monotonic() if running else None)

    @property
    def running(self) -> bool:
        return self._state[1] is not None

    @property
    def left(self) -> float:
        """The seconds that remain. Negative once the time has run out."""
        left, since = self._state
        return left if since is None else left - (time.monotonic() - since)


@contextmanager
def track_timeout(set_running: Callable[[bool], None]) -> Iterator[None]:
    """Count the time inside this context against the current thread's timeout.

    `set_running` is called with True each time that the clock starts, and False when it stops.
    """
    _thread.set_running = set_running
    set_running(True)
    try:
        yield
    finally:
        _thread.set_running = None
        set_running(False)


@contextmanager
def pause_timeout() -> Iterator[None]:
    """Pause the current thread's timeout inside this context, if it has one."""
    set_running, _thread.set_running = getattr(_thread, "set_running", None), None
    if set_running:
        set_running(False)
    try:
        yield
    finally:
        _thread.set_running = set_running
        if set_running:
            set_running(True)


def cores() -> int:
    """Count the CPU cores available: how many calls can run at once without slowing each other."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
