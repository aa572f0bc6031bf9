"""Measures how long a rollout waits for environments or for grading, with nothing being sampled."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Activity = Literal["sampling", "environment"]


class RolloutTimer:
    """Measures the time in which none of a rollout's episodes is sampling. Not thread-safe."""

    def __init__(self) -> None:
        self.env_wait_seconds = 0.0
        """The time in which episodes were in their environments, and none was sampling."""
        self.grading_wait_seconds = 0.0
        """The time in which no episode was running, which is counted as waiting for grading."""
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
        """Add the time since the last update to a total, unless an episode was sampling."""
        now = time.perf_counter()
        if not self._active.total():
            self.grading_wait_seconds += now - self._since
        elif not self._active["sampling"]:
            self.env_wait_seconds += now - self._since
        self._since = now
