"""Collects rollouts: runs one coroutine for each episode, and grades the episodes into groups.

The coroutines run on a background event loop, and never wait for each other. The thread that
starts them blocks in `Sampler.wait`, and runs the rewards that cannot run in a worker.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from burnish.chat.chat_format import ChatFormat
from burnish.errors import BrokenReward
from burnish.plugins.awaiting import own_event_loop, run_coroutine, wait_for_any
from burnish.protocols import Sampler
from burnish.rewards.grading import (
    Grader,
    GradingBatch,
    SampleKey,
    check_failures,
    lower_timeout_rewards,
)
from burnish.rollout.dynamic_sampling import Screening
from burnish.rollout.episode import EpisodeFactory
from burnish.rollout.timer import RolloutTimer
from burnish.types import (
    Episode,
    Grade,
    Group,
    Request,
    RewardInput,
    Sampling,
    TokenIds,
    TokenizedTask,
    Trajectory,
)

T = TypeVar("T")

_EpisodeBuilder = Callable[[Grade | None], Episode]
"""A function that builds a finished `Episode`, given the grade from its reward functions."""

_REMEDY = "Fix it and start the same run again, or raise `grading.max_error_rate`."


class GroupRequest(NamedTuple):
    """A task to sample a group of episodes for."""

    tokenized: TokenizedTask
    seed: tuple[int, ...]
    """The group's random seed. Each reply's seed is (*seed, *key, sample), where `key` identifies
    the reply within its episode, and `sample` is the episode's index in the group."""


def seed_groups(tasks: Iterable[TokenizedTask], stream: tuple[int, ...]) -> list[GroupRequest]:
    """Give each task a seed: `stream`, followed by the task's index."""
    return [GroupRequest(tokenized, (*stream, index)) for index, tokenized in enumerate(tasks)]


@dataclass(frozen=True)
class RolloutCollector:
    """Samples and grades episodes. Each episode is submitted for grading as soon as it ends."""

    sampler: Sampler
    grader: Grader
    chat: ChatFormat
    episodes: EpisodeFactory | None = None
    """Creates the multi-turn episodes of an environment, tools or an agent. None for single
    turns."""
    max_steps: int = 1
    """The run's number of training steps, for rewards that follow a schedule."""

    def collect(
        self, tasks: Sequence[TokenizedTask], sampling: Sampling, stream: tuple[int, ...]
    ) -> list[Group]:
        """Sample and grade one group of episodes for each task."""
        with self.open(sampling) as rollout:
            rollout.start(seed_groups(tasks, stream))
            return rollout.finish()

    @contextmanager
    def open(
        self, sampling: Sampling, priority: int = 0, screening: Screening | None = None
    ) -> Iterator["Rollout"]:
        """Yield a `Rollout` in which the caller starts groups. On exit, cancel running episodes."""
        with self.grader.batch(sampling.samples) as grading, ExitStack() as session:
            session.enter_context(self.sampler.session())
            rollout = Rollout(self, sampling, priority, screening, grading, session.close)
            try:
                yield rollout
            finally:
                rollout.cancel()


class Rollout:
    """The groups of one step or evaluation. More can be started while others are running."""

    def __init__(
        self,
        collector: RolloutCollector,
        sampling: Sampling,
        priority: int,
        screening: Screening | None,
        grading: GradingBatch,
        end_session: Callable[[], None],
    ) -> None:
        self.timer = RolloutTimer()
        self.requests: list[GroupRequest] = []
        self._collector, self._sampling, self._priority = collector, sampling, priority
        self._screening, self._grading, self._end_session = screening, grading, end_session
        self._running: dict[int, Future[list[_EpisodeBuilder]]] = {}
        self._screened: dict[int, list[_EpisodeBuilder]] = {}
        """For each group that passed screening, its first episodes, kept while the rest run."""
        self._graded: dict[int, Group] = {}
        self._reward_inputs: dict[SampleKey, RewardInput] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, requests: Iterable[GroupRequest]) -> None:
        """Start these groups, without waiting for them."""
        first = len(self.requests)
        self.requests += requests
        size = self._screening.samples if self._screening else self._sampling.samples
        indices = range(first, len(self.requests))
        self._running |= run_coroutine(self._start_groups(indices, range(size)))

    def as_graded(self) -> Iterator[tuple[int, Group]]:
        """Yield each group with its index as soon as it is graded, until none is running."""
        initial = set(self._running)
        while self._running:
            self._collector.sampler.wait(self._running.values())
            done = [index for index, future in self._running.items() if future.done()]
            self._grade(done)
            done = [index for index in done if index in self._graded]
            # A broken reward should stop the run now, and not after many more groups.
            if initial.intersection(done) and initial <= self._graded.keys():
                self._check([self._graded[index] for index in sorted(initial)], warn=False)
            groups = self._lower_timeouts([self._graded[index] for index in done])
            yield from zip(done, groups, strict=True)

    def finish(self) -> list[Group]:
        """Wait for all groups, and return them in order. Too many failed grades raise an error."""
        if self._screening:  # A group may need more episodes once it is graded.
            list(self.as_graded())
        for future in self._running.values():
            self._collector.sampler.wait([future])
            future.result()
        self._end_session()  # A reward model that runs in this process needs the cache's memory.
        self._grade(list(self._running))
        self.timer.update()
        groups = [group for _, group in sorted(self._graded.items())]
        self._check(groups, warn=True)
        return self._lower_timeouts(groups)

    def cancel(self) -> None:
        """Stop the episodes that are still running, and close their environments."""

        async def cancel_tasks() -> None:
            for task in (tasks := list(self._tasks)):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        run_coroutine(cancel_tasks())

    async def _start_groups(
        self, indices: Iterable[int], samples: range
    ) -> dict[int, Future[list[_EpisodeBuilder]]]:
        """Start these groups' episodes, and return a future for each group.

        All episodes start in one iteration of the event loop, so that their first requests reach
        the sampler together.
        """
        factory, futures = self._collector.episodes, {}
        run = partial(self._run_episode, factory) if factory else self._run_single_turn
        for index in indices:
            episodes = [self._spawn(run((index, n))) for n in samples]
            waiting = self._wait_for_group(index, episodes)
            futures[index] = asyncio.run_coroutine_threadsafe(waiting, own_event_loop())
        return futures

    def _spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _wait_for_group(
        self, index: int, episodes: Sequence[asyncio.Task[_EpisodeBuilder]]
    ) -> list[_EpisodeBuilder]:
        """Wait for a group's episodes, and then for its rewards that run in the background."""
        builders = await asyncio.gather(*episodes)
        for future in self._grading.close_group(index):
            await wait_for_any([future])
        return builders

    async def _run_single_turn(self, key: SampleKey) -> _EpisodeBuilder:
        tokenized = self.requests[key[0]].tokenized
        task, t = tokenized.task, await self._generate(key, tokenized.prompt_ids)
        reply = self._collector.chat.parse_reply(t.response_ids, t.prompt_text, task.tools)
        t = replace(t, text=reply.text)
        ids, lengths = t.response_ids, (len(t.response_ids),)
        attempt = RewardInput(
            task, t.text, ids, t.finish, t.prompt_text, (), t.version, reply.message, lengths
        )
        self._submit(key, attempt)
        messages = [*self._collector.chat.conversation(task).messages, reply.turn]
        return lambda grade: Episode(
            [t], grade or Grade(None), t.finish, turn_lengths=lengths, messages=messages
        )

    async def _run_episode(self, factory: EpisodeFactory, key: SampleKey) -> _EpisodeBuilder:
        runner = factory.new_episode(self.requests[key[0]].tokenized.task)
        with self.timer.track("environment"):
            await runner.run(partial(self._generate, key), partial(self._submit, key))
        return runner.episode

    def _submit(self, key: SampleKey, item: RewardInput) -> None:
        """Submit an episode for grading, and keep its `RewardInput` for the rollout table."""
        self._reward_inputs[key] = replace(item, max_steps=self._collector.max_steps)
        self._grading.add(key, self._reward_inputs[key])

    async def _generate(
        self,
        sample: SampleKey,
        prompt_ids: TokenIds,
        key: tuple[int, ...] = (),
        limit: int | None = None,
        stop: tuple[str, ...] = (),
    ) -> Trajectory:
        group, factory = self.requests[sample[0]].seed, self._collector.episodes
        seed, episodes = (*group, *key, sample[1]), factory.concurrency if factory else 0
        sampling = replace(self._sampling, stop=(*self._sampling.stop, *stop))
        request = Request(prompt_ids, sampling, seed, limit, group, self._priority, episodes)
        with self.timer.track("sampling"):
            return await self._collector.sampler.generate(request)

    def _grade(self, indices: Sequence[int]) -> None:
        """Build the groups at `indices`, whose episodes and background rewards have ended.

        With `Screening`, a group whose first episodes differ is not built yet. Its remaining
        episodes are started instead.
        """
        builders = {n: self._screened.pop(n, []) + self._running.pop(n).result() for n in indices}
        grades = self._grading.grades(indices)
        for index in indices:
            keyed = [((index, n), build) for n, build in enumerate(builders[index])]
            episodes = [
                replace(build(grades.get(key)), reward_input=self._reward_inputs.get(key))
                for key, build in keyed
            ]
            group = Group(self.requests[index].tokenized.task, episodes)
            if self._screening and self._screening.should_complete(*self._lower_timeouts([group])):
                self._screened[index] = builders[index]
                self._grading.reopen_group(index)
                rest = range(len(episodes), self._sampling.samples)
                self._running |= run_coroutine(self._start_groups([index], rest))
            else:
                self._graded[index] = group

    def _check(self, groups: Sequence[Group], warn: bool) -> None:
        """Raise `BrokenReward` if too many episodes failed or timed out.

        If `warn` is true, failures that stay below the limit are logged as a warning.
        """
        grader = self._collector.grader
        grades = [episode.grade for group in groups for episode in group.episodes]
        faults, max_rate = sum(bool(grade.fault) for grade in grades), grader.config.max_error_rate
        timed_out = any(grade.timed_out for grade in grades)
        is_graded = faults > 0 or timed_out or any(grader.rewards.values())
        if faults > max_rate * len(grades) or (is_graded and warn):
            check_failures(grades, grader.config, _REMEDY)
        if self._sampling.for_training and all(grade.timed_out for grade in grades):
            raise BrokenReward(
                f"All {len(grades)} responses of the step timed out. {grades[0].timeout_cause} "
                "Fix that, or raise the limit. The time limits are `grading.timeout` for a reward, "
                "and `env.timeout` for an environment or an agent."
            )

    def _lower_timeouts(self, groups: list[Group]) -> list[Group]:
        is_auto = self._collector.grader.config.timeout_reward == "auto"
        return lower_timeout_rewards(groups) if is_auto else groups
