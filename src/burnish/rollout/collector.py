"""Collects rollouts: samples responses to a list of tasks, and grades them into groups."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from burnish.errors import BrokenReward
from burnish.rewards.grading import Grader, GradingBatch, SampleKey
from burnish.rewards.outcomes import check_failures, lower_timeout_rewards
from burnish.rollout.episode import EpisodeContext
from burnish.rollout.turns import run_episodes
from burnish.types import (
    Episode,
    Grade,
    Group,
    Question,
    Request,
    RewardInput,
    Sampler,
    Sampling,
    Trajectory,
)

_EpisodeBuilder = Callable[[Grade | None], Episode]
"""Completes a sampled episode, given the grade from its reward functions."""

_REMEDY = "Fix it and start the same run again, or raise `grading.max_error_rate`."


class UngradedRollouts(NamedTuple):
    """Episodes that have been sampled, and whose grading may still be running."""

    questions: Sequence[Question]
    sampling: Sampling
    episodes: dict[SampleKey, _EpisodeBuilder]
    grading: GradingBatch


@dataclass(frozen=True)
class RolloutCollector:
    """Samples and grades episodes. Each response is submitted for grading as soon as it ends."""

    sampler: Sampler
    grader: Grader
    episode_context: EpisodeContext | None = None
    """Set only for multi-turn episodes, with an environment or tools."""

    def collect(
        self, questions: Sequence[Question], sampling: Sampling, stream: tuple[int, ...]
    ) -> list[Group]:
        """Sample and grade one group of episodes for each question."""
        with self.sample(questions, sampling, stream) as rollouts:
            return self.grade(rollouts)

    @contextmanager
    def sample(
        self, questions: Sequence[Question], sampling: Sampling, stream: tuple[int, ...]
    ) -> Iterator[UngradedRollouts]:
        """Sample all the episodes. Inside the block the sampler is free, and `grade` comes next.

        A response's random seed is `stream`, its question's index and its own index. Leaving the
        block cancels any grading that is still pending.
        """
        context = self.episode_context
        run = partial(self._sample_multi_turn, context) if context else self._sample_single_turn
        with self.grader.batch(sampling.samples) as batch:
            episodes = run(questions, sampling, stream, batch)
            yield UngradedRollouts(questions, sampling, episodes, batch)

    def grade(self, rollouts: UngradedRollouts) -> list[Group]:
        """Wait for the rewards and build the groups. Raises `BrokenReward` if too many failed."""
        questions, sampling, builders, batch = rollouts
        results = batch.grades()
        episodes = {key: build(results.get(key)) for key, build in builders.items()}
        grades = [episode.grade for _, episode in sorted(episodes.items())]
        if any(self.grader.rewards.values()) or any(grade.fault for grade in grades):
            check_failures(grades, self.grader.config.max_error_rate, _REMEDY)
        if sampling.trained and all(grade.timed_out for grade in grades):
            raise BrokenReward(
                f"All {len(grades)} responses of the step ran out of time. The reward function or "
                "the environment probably hangs. Fix it, or raise `grading.timeout` or "
                "`env.timeout`."
            )
        groups = [
            Group(question.task, [episodes[index, sample] for sample in range(sampling.samples)])
            for index, question in enumerate(questions)
        ]
        if self.grader.config.timeout_reward == "auto":
            return lower_timeout_rewards(groups)
        return groups

    def _sample_single_turn(
        self,
        questions: Sequence[Question],
        sampling: Sampling,
        stream: tuple[int, ...],
        batch: GradingBatch,
    ) -> dict[SampleKey, _EpisodeBuilder]:
        requests = [Request(q.prompt_ids, (*stream, index)) for index, q in enumerate(questions)]
        sampled: dict[SampleKey, Trajectory] = {}

        def deliver(index: int, sample: int, t: Trajectory) -> None:
            sampled[index, sample] = t
            task = questions[index].task
            attempt = RewardInput(
                task, t.text, t.response_ids, t.finish, t.prompt_text, (), t.version
            )
            batch.add((index, sample), attempt)

        with self.sampler.session(sampling) as sample:
            sample(requests, deliver)
        return {key: partial(_single_turn_episode, t) for key, t in sampled.items()}

    def _sample_multi_turn(
        self,
        episode_context: EpisodeContext,
        questions: Sequence[Question],
        sampling: Sampling,
        stream: tuple[int, ...],
        batch: GradingBatch,
    ) -> dict[SampleKey, _EpisodeBuilder]:
        numbers = range(sampling.samples)
        tasks = {(index, n): q.task for index, q in enumerate(questions) for n in numbers}
        with self.sampler.session(sampling, turns=True) as sample:
            runners = run_episodes(episode_context, tasks, sample, stream, batch)
        return {key: runner.episode for key, runner in runners.items()}


def _single_turn_episode(trajectory: Trajectory, grade: Grade | None) -> Episode:
    return Episode([trajectory], grade or Grade(None), trajectory.finish)
