"""Time limits that count only a call's own work: not its wait in a queue, nor a slow import."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_thread = threading.local()


class Clock:
    """Counts down from `seconds` while it runs. Any thread may read it."""

    def __init__(self, seconds: float) -> None:
        self._state: tuple[float, float | None] = (seconds, None)

    def run(self, running: bool) -> None:
        self._state = (self.left, time.monotonic() if running else None)

    @property
    def running(self) -> bool:
        return self._state[1] is not None

    @property
    def left(self) -> float:
        left, since = self._state
        return left if since is None else left - (time.monotonic() - since)


@contextmanager
def on_the_clock(run: Callable[[bool], None]) -> Iterator[None]:
    """`run` is told each time that this thread's clock starts or stops."""
    _thread.run = run
    run(True)
    try:
        yield
    finally:
        _thread.run = None
        run(False)


@contextmanager
def off_the_clock() -> Iterator[None]:
    run, _thread.run = getattr(_thread, "run", None), None
    if run:
        run(False)
    try:
        yield
    finally:
        _thread.run = run
        if run:
            run(True)


def cores() -> int:
    """How many calls can run at once without using up each other's time."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
