"""Grading responses with a weighted list of reward functions, plain or `async`."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from typing import Any, Self

from burnish.rewards.calling import Reward
from burnish.types import Grade, Task, Trajectory

_MOST_AWAITED = 64


class Grader:
    """Plain functions run in the caller's thread, where a breakpoint or an alarm signal works.

    `async` ones share one event loop for the whole run, as their clients expect. It has its own
    thread, because a notebook's thread is already running one.
    """

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._rewards = rewards
        self._loop = asyncio.new_event_loop()
        self._turns = asyncio.Semaphore(_MOST_AWAITED)
        self._closing = asyncio.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._serve, name="burnish-rewards", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)

    def grade(self, items: Sequence[tuple[Task, Trajectory]]) -> list[Grade]:
        started = [[self._start(reward, *item) for reward in self._rewards] for item in items]
        return [
            self._combine([r.result() if isinstance(r, Future) else r for r in results], task)
            for results, (task, _) in zip(started, items, strict=True)
        ]

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())

    def _start(self, reward: Reward, task: Task, trajectory: Trajectory) -> Any:
        try:
            result = reward.call(task, trajectory)
        except (Exception, SystemExit) as error:
            return error
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(self._await(result), self._loop)
        return result

    async def _await(self, result: Awaitable[Any]) -> Any:
        async with self._turns:
            try:
                return await result
            except (Exception, SystemExit) as error:
                return error

    def _combine(self, results: list[Any], task: Task) -> Grade:
        """The weighted sum. If one part has no reward then neither has the whole."""
        total: float | None = 0.0
        metrics: dict[str, float] = {}
        error = None
        for reward, result in zip(self._rewards, results, strict=True):
            part = reward.interpret(result, task)
            error = error or part.error
            total = (
                None
                if total is None or part.reward is None
                else total + reward.weight * part.reward
            )
            metrics |= part.metrics
            if len(self._rewards) > 1 and part.reward is not None:
                metrics[reward.name.rpartition(":")[2]] = part.reward
        return Grade(total, metrics, error)
