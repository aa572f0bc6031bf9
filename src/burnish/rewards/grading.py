"""Grading responses as they are generated, each with the weighted rewards of its data source."""

import inspect
import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from burnish.config.schema import GradingConfig
from burnish.plugins.awaiting import AsyncLimiter, is_async
from burnish.plugins.clock import cores
from burnish.rewards.outcomes import combine_rewards, timeout_grade
from burnish.rewards.process_pool import GradingPool, LocalGradingProcesses
from burnish.rewards.reward_function import RewardFunction
from burnish.rewards.worker import NeedsMainProcess
from burnish.types import Grade, RewardInput

log = logging.getLogger(__name__)

SampleKey = tuple[int, int]
"""(index of the group, index of the sample within that group)"""

MAX_AUTO_WORKERS = 8
"""The most worker processes that `grading.workers=auto` starts."""


@dataclass
class _Call:
    """One call of one reward function: on a single response, or on a group if it is batched."""

    reward: RewardFunction
    inputs: dict[SampleKey, RewardInput]
    result: "Future[Any] | list[Grade] | None" = None
    """None while the call is waiting to run in the training process."""


class Grader:
    """Runs reward calls in worker processes, on an event loop (if async), or in this process.

    Use it as a context manager, which stops the workers on exit.
    """

    def __init__(
        self,
        rewards: Mapping[str, Sequence[RewardFunction]],
        config: GradingConfig,
        workers: GradingPool | None = None,
    ) -> None:
        """`rewards` maps source names to their rewards. By default, `workers` are local."""
        self.rewards = rewards
        self.config = config
        count = min(cores(), MAX_AUTO_WORKERS) if config.workers == "auto" else config.workers
        self._workers = workers or (
            GradingPool(count, LocalGradingProcesses(config.timeout)) if count else None
        )
        self._in_process_lock = threading.Lock()
        """Serializes the rewards that run in this process, when several steps are graded at
        once."""
        self._async_limiter = AsyncLimiter(config.concurrency, config.timeout)
        self._main_process_only: set[RewardFunction] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._workers:
            self._workers.close()

    @contextmanager
    def batch(self, group_size: int) -> Iterator["GradingBatch"]:
        """Open a batch of responses to grade. Calls that are still pending on exit are canceled."""
        batch = GradingBatch(self, group_size)
        try:
            yield batch
        finally:
            for call in batch.calls:
                if isinstance(call.result, Future):
                    call.result.cancel()

    def start(self, call: _Call) -> None:
        """Start a call in the background, unless it must run in this process."""
        reward, inputs = call.reward, list(call.inputs.values())
        in_process = reward in self._main_process_only or (
            reward.builtin and reward.builtin.in_process
        )
        if is_async(reward.function):
            call.result = self._async_limiter.submit(
                partial(_call_async, partial(reward.grade, inputs))
            )
        elif self._workers and not in_process:
            call.result = self._workers.submit(reward, inputs)

    def run_if_pending(self, call: _Call) -> None:
        """Wait for a worker's result, and run the call in this thread if no worker could."""
        reward = call.reward
        if isinstance(call.result, Future) and not is_async(reward.function):
            call.result = call.result.result()
        if isinstance(call.result, NeedsMainProcess):
            if reward not in self._main_process_only:
                log.warning(
                    "The reward `%s` runs in the training process, with no time limit: %s.",
                    reward.config.name,
                    call.result.reason,
                )
            self._main_process_only.add(reward)
            call.result = None
        if call.result is None:
            with self._in_process_lock:
                result = reward.grade(list(call.inputs.values()))
            if isinstance(result, list):
                call.result = result
            else:
                call.result = self._async_limiter.submit(partial(_call_async, lambda: result))

    def finish(self, call: _Call) -> list[Grade]:
        """Wait for a call's grades, and apply `grading.timeout_reward` to those that timed out."""
        inputs = list(call.inputs.values())
        try:
            grades = call.result.result() if isinstance(call.result, Future) else call.result
        except TimeoutError:
            # An async reward waits on a service, so its timeout is not the response's fault.
            problem = f"gave no result in {self.config.timeout:g} s (`grading.timeout`)"
            return call.reward.failed_grades(problem, inputs)
        subject = f"the reward `{call.reward.config.name}`"
        return [
            timeout_grade(self.config, f"On {item.task.origin}, {subject}")
            if grade.timed_out
            else grade
            for grade, item in zip(grades or [], inputs, strict=True)
        ]


class GradingBatch:
    """The responses of one step, graded as they are added. A batched reward gets whole groups."""

    def __init__(self, grader: Grader, group_size: int) -> None:
        self.calls: list[_Call] = []
        self._grader = grader
        self._group_size = group_size
        self._partial_groups: defaultdict[int, dict[SampleKey, RewardInput]] = defaultdict(dict)

    def add(self, key: SampleKey, item: RewardInput) -> None:
        """Start grading a response, and start the batched rewards if it completes its group."""
        self._start({key: item}, batched=False)
        self._partial_groups[key[0]][key] = item
        if len(self._partial_groups[key[0]]) == self._group_size:
            self._start(self._partial_groups.pop(key[0]), batched=True)

    def grades(self) -> dict[SampleKey, Grade]:
        """Wait for all calls and combine their grades. A response with no rewards is left out."""
        while self._partial_groups:
            self._start(self._partial_groups.popitem()[1], batched=True)
        calls = sorted(self.calls, key=lambda call: min(call.inputs))
        for call in calls:
            self._grader.run_if_pending(call)
        parts: defaultdict[SampleKey, dict[RewardFunction, Grade]] = defaultdict(dict)
        for call in calls:
            for key, grade in zip(call.inputs, self._grader.finish(call), strict=True):
                parts[key][call.reward] = grade
        return {key: combine_rewards(found) for key, found in parts.items()}

    def _start(self, inputs: dict[SampleKey, RewardInput], batched: bool) -> None:
        for reward in self._grader.rewards[next(iter(inputs.values())).task.source]:
            if reward.convention.batched == batched:
                self.calls.append(_Call(reward, dict(sorted(inputs.items()))))
                self._grader.start(self.calls[-1])


async def _call_async(call: Any) -> list[Grade]:
    result = call()
    return await result if inspect.isawaitable(result) else result
