"""Grading responses as they are generated, each with the weighted rewards of its data source."""

import inspect
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from burnish.config.schema import GradingConfig
from burnish.errors import BrokenReward
from burnish.plugins.awaiting import AsyncLimiter, count_cpu_cores, is_async
from burnish.rewards.process_pool import GradingPool, LocalGradingProcesses, NeedsMainProcess
from burnish.rewards.results import add_token_rewards
from burnish.rewards.reward_function import RewardFunction
from burnish.types import Episode, Fault, Grade, Group, RewardInput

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
    """The grades or their future. It is None while the call waits to run in this process."""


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
        count = (
            min(count_cpu_cores(), MAX_AUTO_WORKERS) if config.workers == "auto" else config.workers
        )
        self._workers = workers or (
            GradingPool(count, LocalGradingProcesses(config.timeout)) if count else None
        )
        self._in_process_lock = threading.Lock()
        """Serializes the rewards that run in this process, if several steps are graded at once."""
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
            for future in batch.futures():
                future.cancel()

    def start(self, call: _Call) -> None:
        """Start a reward call in the background, unless it must run in this process."""
        reward, inputs = call.reward, list(call.inputs.values())
        in_process = reward.builtin and reward.builtin.in_process
        if is_async(reward.function):
            call.result = self._await(partial(reward.grade, inputs))
        elif self._workers and not in_process and reward not in self._main_process_only:
            call.result = self._workers.submit(reward, inputs)

    def run_if_pending(self, call: _Call) -> None:
        """Wait for the call's worker, or run the reward in this thread if no worker can run it."""
        reward = call.reward
        if isinstance(call.result, Future) and not is_async(reward.function):
            call.result = call.result.result()
        if isinstance(call.result, NeedsMainProcess):
            if reward not in self._main_process_only:
                warning = "The reward `%s` runs in the training process, with no time limit: %s."
                log.warning(warning, reward.config.name, call.result.reason)
            self._main_process_only.add(reward)
            call.result = None
        if call.result is None:
            with self._in_process_lock:
                result = reward.grade(list(call.inputs.values()))
            call.result = result if isinstance(result, list) else self._await(lambda: result)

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
            replace(
                timeout_grade(self.config, f"On {item.task.origin}, {subject}"),
                metrics=grade.metrics,
            )
            if grade.timed_out
            else grade
            for grade, item in zip(grades or [], inputs, strict=True)
        ]

    def _await(self, call: Callable[[], Any]) -> Future[list[Grade]]:
        """Run `call` and await its result on the event loop, within the limits for async calls."""

        async def run() -> list[Grade]:
            result = call()
            return await result if inspect.isawaitable(result) else result

        return self._async_limiter.submit(run)


class GradingBatch:
    """The responses of one step, graded as they are added. A batched reward gets whole groups."""

    def __init__(self, grader: Grader, group_size: int) -> None:
        self._calls: defaultdict[int, list[_Call]] = defaultdict(list)
        """The reward calls of each group."""
        self._grader = grader
        self._group_size = group_size
        self._partial_groups: defaultdict[int, dict[SampleKey, RewardInput]] = defaultdict(dict)

    def add(self, key: SampleKey, item: RewardInput) -> None:
        """Start grading a response, and start the batched rewards if it completes its group."""
        self._start({key: item}, batched=False)
        self._partial_groups[key[0]][key] = item
        if len(self._partial_groups[key[0]]) == self._group_size:
            self._start(self._partial_groups.pop(key[0]), batched=True)

    def close_group(self, group: int) -> list[Future[Any]]:
        """Start the batched rewards on a group that gets no more responses.

        Returns the futures of all of the group's background calls.
        """
        if inputs := self._partial_groups.pop(group, None):
            self._start(inputs, batched=True)
        return self.futures([group])

    def reopen_group(self, group: int) -> None:
        """Accept more responses for a graded group. Batched rewards will grade all of it again."""
        for call in self._calls.pop(group, []):
            if call.reward.convention.batched:
                self._partial_groups[group] |= call.inputs
            else:
                self._calls[group].append(call)

    def futures(self, groups: Iterable[int] | None = None) -> list[Future[Any]]:
        """Return the futures of the background calls for `groups`, or for all groups if None."""
        return [call.result for call in self._calls_of(groups) if isinstance(call.result, Future)]

    def grades(self, groups: Iterable[int] | None = None) -> dict[SampleKey, Grade]:
        """Wait for the reward calls of `groups`, and return each response's combined grade.

        The `groups` must be closed already. If None, all groups are closed and graded. A response
        with no reward functions is left out.
        """
        for group in list(self._partial_groups) if groups is None else ():
            self.close_group(group)
        calls = sorted(self._calls_of(groups), key=lambda call: min(call.inputs))
        for call in calls:
            self._grader.run_if_pending(call)
        parts: defaultdict[SampleKey, dict[RewardFunction, Grade]] = defaultdict(dict)
        for call in calls:
            for key, grade in zip(call.inputs, self._grader.finish(call), strict=True):
                parts[key][call.reward] = grade
        return {key: _combine_rewards(found) for key, found in parts.items()}

    def _calls_of(self, groups: Iterable[int] | None) -> list[_Call]:
        groups = list(self._calls) if groups is None else groups
        return [call for group in groups for call in self._calls.get(group, ())]

    def _start(self, inputs: dict[SampleKey, RewardInput], batched: bool) -> None:
        for reward in self._grader.rewards[next(iter(inputs.values())).task.source]:
            if reward.convention.batched == batched:
                call = _Call(reward, dict(sorted(inputs.items())))
                self._calls[min(inputs)[0]].append(call)
                self._grader.start(call)


def _combine_rewards(parts: Mapping[RewardFunction, Grade]) -> Grade:
    """Return the weighted sum of a response's rewards.

    If there are several rewards, each one's unweighted value is also recorded as a metric.
    """
    short_names = [reward.config.name.rpartition(":")[2] for reward in parts]
    full_names = [reward.config.name for reward in parts]
    terms, scores, weights = [], {}, {}
    for number, (reward, part) in enumerate(parts.items()):
        short, full = short_names[number], full_names[number]
        name = short if short_names.count(short) == 1 else full
        if full_names.count(full) > 1:
            name += f"#{full_names[: number + 1].count(full)}"
        scores[name], weights[name] = part.reward, reward.config.weight
        if part.reward is None:
            if part.fault or not reward.convention.abstains:
                terms.append(part)
            continue
        metrics = {**part.metrics, name: part.reward} if len(parts) > 1 else part.metrics
        weight = reward.config.weight
        tokens = tuple(weight * x for x in part.token_rewards)
        terms.append(
            replace(part, reward=weight * part.reward, metrics=metrics, token_rewards=tokens)
        )
    return replace(sum_grades(terms), scores=scores, weights=weights)


def sum_grades(terms: Sequence[Grade]) -> Grade:
    """Sum grades and merge their metrics. If any term has no reward, the sum has none."""
    rewards = [term.reward for term in terms if term.reward is not None]
    return Grade(
        sum(rewards) if terms and len(rewards) == len(terms) else None,
        {name: value for term in terms for name, value in term.metrics.items()},
        next((term.fault for term in terms if term.fault), None),
        any(term.timed_out for term in terms),
        next((term.extracted for term in terms if term.extracted is not None), None),
        add_token_rewards([term.token_rewards for term in terms]),
        {name: score for term in terms for name, score in term.scores.items()},
        next((term.timeout_cause for term in terms if term.timed_out), ""),
        {name: weight for term in terms for name, weight in term.weights.items()},
    )


def timeout_grade(config: GradingConfig, subject: str, problem: str = "timed out") -> Grade:
    """Return the grade for a timeout, as `grading.timeout_reward` defines it.

    `subject` starts the error message, as in "On tasks.jsonl, line 1, the reward `f`".
    """
    cause = f"{subject} {problem}."
    fault = Fault(cause) if config.timeout_reward is None else None
    reward = 0.0 if config.timeout_reward == "auto" else config.timeout_reward
    return Grade(reward, fault=fault, timed_out=True, timeout_cause=cause)


def lower_timeout_rewards(groups: Sequence[Group]) -> list[Group]:
    """Lower each timed-out episode's reward to the lowest reward of the others in its group.

    Only episodes that finished in time count. If the group has none, the lowest reward from the
    same data source is used.
    """

    def in_time(group: Group) -> list[float]:
        grades = (episode.grade for episode in group.episodes)
        return [g.reward for g in grades if g.reward is not None and not g.timed_out]

    def lowered(episode: Episode, others: Sequence[float]) -> Episode:
        grade = episode.grade
        if not grade.timed_out or grade.reward is None:
            return episode
        return replace(episode, grade=replace(grade, reward=min([grade.reward, *others])))

    by_source: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        by_source[group.task.source] += in_time(group)
    result = []
    for group in groups:
        others = in_time(group) or by_source[group.task.source]
        result.append(replace(group, episodes=[lowered(e, others) for e in group.episodes]))
    return result


def check_failures(grades: Sequence[Grade], config: GradingConfig, remedy: str) -> None:
    """Warn about failed grades, or raise `BrokenReward` if they exceed `config.max_error_rate`.

    `remedy` is the advice that the error ends with.
    """
    if faults := [grade.fault for grade in grades if grade.fault]:
        first = faults[0]
        finding = f"Grading failed on {len(faults)} of {len(grades)} responses. {first.message}"
        if len(faults) > config.max_error_rate * len(grades):
            trace = first.traceback and f"\nThe first failure's traceback:\n{first.traceback}"
            raise BrokenReward(f"{finding} {remedy}{trace}")
        log.warning("%s They are left out.", finding)
    elif all(grade.reward is None for grade in grades):
        log.warning("The reward returned None for all %d responses.", len(grades))
    if causes := [grade.timeout_cause for grade in grades if grade.timed_out and not grade.fault]:
        effect = "count as wrong"
        if isinstance(config.timeout_reward, float):
            effect = f"get `grading.timeout_reward`, which is {config.timeout_reward:g}"
        finding = f"{len(causes)} of {len(grades)} responses timed out, and {effect}."
        log.warning("%s", f"{finding} {causes[0]}".strip())
