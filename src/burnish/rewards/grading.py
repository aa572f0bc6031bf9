"""Grading responses with a weighted list of reward functions, plain or `async`."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any

from burnish.rewards.calling import Reward
from burnish.types import Grade, Task, Trajectory

_MOST_AWAITED = 64


def grade(rewards: Sequence[Reward], items: Sequence[tuple[Task, Trajectory]]) -> list[Grade]:
    """Plain functions run in the caller's thread, where a breakpoint or an alarm signal works."""
    turns = asyncio.Semaphore(_MOST_AWAITED)
    started: list[Any] = []
    try:
        started.extend(_start(reward, *item, turns) for item in items for reward in rewards)
        results = (result.result() if isinstance(result, Future) else result for result in started)
        return [
            _combine(rewards, [reward.interpret(next(results), task) for reward in rewards])
            for task, _ in items
        ]
    finally:
        for result in started:
            if isinstance(result, Future):
                result.cancel()


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for the whole process, since users' clients and locks bind to the first that they meet.

    It has its own thread, because a notebook's is already running a loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(
        target=loop.run_forever, name=f"burnish-rewards-{process}", daemon=True
    ).start()
    return loop


def _start(reward: Reward, task: Task, trajectory: Trajectory, turns: asyncio.Semaphore) -> Any:
    """What the function returned or raised, or a future of that."""
    try:
        result = reward.call(task, trajectory)
    except (Exception, SystemExit) as error:
        return error
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(_await(result, turns), _event_loop(os.getpid()))
    return result


async def _await(result: Awaitable[Any], turns: asyncio.Semaphore) -> Any:
    async with turns:
        try:
            return await result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return error


def _combine(rewards: Sequence[Reward], parts: Sequence[Grade]) -> Grade:
    """The weighted sum. If one part has no reward then neither has the whole."""
    names = [reward.name.rpartition(":")[2] for reward in rewards]
    terms: list[float] = []
    metrics: dict[str, float] = {}
    for reward, name, part in zip(rewards, names, parts, strict=True):
        metrics |= part.metrics
        if part.reward is not None:
            terms.append(reward.weight * part.reward)
            if len(rewards) > 1:
                metrics[name if names.count(name) == 1 else reward.name] = part.reward
    error = next((part.error for part in parts if part.error), None)
    return Grade(sum(terms) if len(terms) == len(parts) else None, metrics, error)
