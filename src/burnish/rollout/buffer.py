"""Rollouts that run ahead of the learner, by a bounded number of steps."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

Gather = Callable[[int, T | None, Callable[[], None]], T]
"""Takes a step; the step before's result, if that is known; and what to call once the next step
may begin sampling."""


class _Started(NamedTuple, Generic[T]):
    result: Future[T]
    made_way: threading.Event


class RolloutBuffer(Generic[T]):
    """Step n + lag begins only when step n is asked for, by which time the sampler has the weights
    of step n - 1. That is both the bound on staleness and the back-pressure."""

    def __init__(self, lag: int, last_step: int) -> None:
        self._lag, self._last_step = lag, last_step
        self._started: dict[int, _Started[T]] = {}

    def take(self, step: int, gather: Gather[T]) -> T:
        """A failure is raised at the step that it belongs to."""
        for number in range(step, min(step + self._lag, self._last_step) + 1):
            if number not in self._started:
                self._started[number] = own = _Started[T](Future(), threading.Event())
                given = (gather, number, self._started.get(number - 1), own)
                threading.Thread(target=_run, args=given, name="burnish-ahead", daemon=True).start()
        return self._started.pop(step).result.result()


def _run(gather: Gather[T], step: int, before: _Started[T] | None, own: _Started[T]) -> None:
    try:
        if before:
            before.made_way.wait()
        known = before.result.result() if before and before.result.done() else None
        own.result.set_result(gather(step, known, own.made_way.set))
    except BaseException as error:
        own.result.set_exception(error)
    own.made_way.set()
