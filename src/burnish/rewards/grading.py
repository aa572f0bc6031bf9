"""Grading attempts as they come, each with the weighted rewards of its task's source."""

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
from burnish.rewards.outcomes import combine, out_of_time
from burnish.rewards.process_pool import GradingPool, LocalGradingProcesses
from burnish.rewards.reward_function import RewardFunction
from burnish.rewards.worker import NeedsMainProcess
from burnish.types import Grade, RewardInput

log = logging.getLogger(__name__)

SampleKey = tuple[int, int]
"""The number of a group, and of a sample in it."""

MOST_WORKERS = 8


@dataclass
class _Call:
    reward: RewardFunction
    attempts: dict[SampleKey, RewardInput]
    result: "Future[Any] | list[Grade] | None" = None
    """None until it is run in this thread."""


class Grader:
    """Holds the workers, until it is left as a context."""

    def __init__(
        self,
        rewards: Mapping[str, Sequence[RewardFunction]],
        config: GradingConfig,
        workers: GradingPool | None = None,
    ) -> None:
        """`rewards` are by the name of a source. Without `workers`, they are on this machine."""
        self.rewards = rewards
        self.config = config
        count = min(cores(), MOST_WORKERS) if config.workers == "auto" else config.workers
        self._workers = workers or (
            GradingPool(count, LocalGradingProcesses(config.timeout)) if count else None
        )
        self._one_at_a_time = threading.Lock()
        """For rewards in this process, when several steps are being graded."""
        self._gate = AsyncLimiter(config.concurrency, config.timeout)
        self._unsuited: set[RewardFunction] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._workers:
            self._workers.close()

    @contextmanager
    def batch(self, group_size: int) -> Iterator["GradingBatch"]:
        batch = GradingBatch(self, group_size)
        try:
            yield batch
        finally:
            for call in batch.calls:
                if isinstance(call.result, Future):
                    call.result.cancel()

    def start(self, call: _Call) -> None:
        """In the background, if it can run there."""
        reward, attempts = call.reward, list(call.attempts.values())
        stays = reward in self._unsuited or (reward.builtin and reward.builtin.in_process)
        if is_async(reward.function):
            call.result = self._gate.submit(partial(_awaited, partial(reward.grade, attempts)))
        elif self._workers and not stays:
            call.result = self._workers.submit(reward, attempts)

    def run_the_rest(self, call: _Call) -> None:
        """In this thread, if a worker did not take it."""
        reward = call.reward
        if isinstance(call.result, Future) and not is_async(reward.function):
            call.result = call.result.result()
        if isinstance(call.result, NeedsMainProcess):
            if reward not in self._unsuited:
                log.warning(
                    "The reward `%s` runs in the training process, with no time limit: %s.",
                    reward.config.name,
                    call.result.reason,
                )
            self._unsuited.add(reward)
            call.result = None
        if call.result is None:
            with self._one_at_a_time:
                result = reward.grade(list(call.attempts.values()))
            if isinstance(result, list):
                call.result = result
            else:
                call.result = self._gate.submit(partial(_awaited, lambda: result))

    def finish(self, call: _Call) -> list[Grade]:
        attempts = list(call.attempts.values())
        try:
            grades = call.result.result() if isinstance(call.result, Future) else call.result
        except TimeoutError:  # what is awaited is a service, so the answer is not to blame
            what = f"gave no result in {self.config.timeout:g} s (`grading.timeout`)"
            return call.reward.broken(what, attempts)
        subject = f"the reward `{call.reward.config.name}`"
        return [
            out_of_time(self.config, f"On {attempt.task.origin}, {subject}")
            if grade.timed_out
            else grade
            for grade, attempt in zip(grades or [], attempts, strict=True)
        ]


class GradingBatch:
    """The attempts of one step. A reward that takes a list gets one group at a time."""

    def __init__(self, grader: Grader, group_size: int) -> None:
        self.calls: list[_Call] = []
        self._grader = grader
        self._group_size = group_size
        self._filling: defaultdict[int, dict[SampleKey, RewardInput]] = defaultdict(dict)

    def add(self, key: SampleKey, attempt: RewardInput) -> None:
        self._start({key: attempt}, batched=False)
        self._filling[key[0]][key] = attempt
        if len(self._filling[key[0]]) == self._group_size:
            self._start(self._filling.pop(key[0]), batched=True)

    def grades(self) -> dict[SampleKey, Grade]:
        """Wait for them all. An attempt whose source has no reward gets none."""
        while self._filling:
            self._start(self._filling.popitem()[1], batched=True)
        calls = sorted(self.calls, key=lambda call: min(call.attempts))
        for call in calls:
            self._grader.run_the_rest(call)
        parts: defaultdict[SampleKey, dict[RewardFunction, Grade]] = defaultdict(dict)
        for call in calls:
            for key, grade in zip(call.attempts, self._grader.finish(call), strict=True):
                parts[key][call.reward] = grade
        return {key: combine(found) for key, found in parts.items()}

    def _start(self, attempts: dict[SampleKey, RewardInput], batched: bool) -> None:
        for reward in self._grader.rewards[next(iter(attempts.values())).task.source]:
            if reward.convention.batched == batched:
                self.calls.append(_Call(reward, dict(sorted(attempts.items()))))
                self._grader.start(self.calls[-1])


async def _awaited(call: Any) -> list[Grade]:
    result = call()
    return await result if inspect.isawaitable(result) else result
