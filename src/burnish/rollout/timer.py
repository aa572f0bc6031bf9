"""Measures how long a rollout waits for environments or for grading, with nothing being sampled."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Activity = Literal["sampling", "environment"]


class RolloutTimer:
    """Tracks what a rollout's episodes are doing. Only one thread at a time may use it."""

    def __init__(self) -> None:
        self.env_wait_seconds = 0.0
        """The time in which episodes were in their environments, and none was sampling."""
        self.grading_seconds = 0.0
        """The time in which no episode was running."""
        self._active: Counter[Activity] = Counter()
        self._since = time.perf_counter()

    @contextmanager
    def track(self, activity: Activity) -> Iterator[None]:
        """Count one episode as doing `activity` within this context."""
        self.update()
        self._active[activity] += 1
        try:
            yield
        finally:
            self.update()
            self._active[activity] -= 1

    def update(self) -> None:
        """Bring the totals up to now."""
        now = time.perf_counter()
        if not self._active.total():
            self.grading_seconds += now - self._since
        elif not self._active["sampling"]:
            self.env_wait_seconds += now - self._since
        self._since = now
