"""From questions to graded groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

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

_Ungraded = Callable[[Grade | None], Episode]

_REMEDY = "Mend it and start the same run again, or raise `grading.max_error_rate`."


@dataclass(frozen=True)
class RolloutCollector:
    sampler: Sampler
    grader: Grader
    stage: EpisodeContext | None = None
    """Only with an environment or tools."""

    def collect(
        self,
        questions: Sequence[Question],
        sampling: Sampling,
        stream: tuple[int, ...],
        sampled: Callable[[], None] = lambda: None,
    ) -> list[Group]:
        """A response's random numbers depend on `stream`, its question's place, and its own.

        `sampled` is called when the sampler is free again, and only grading is left.
        """
        play = partial(self._in_turns, self.stage) if self.stage else self._at_once
        with self.grader.batch(sampling.samples) as batch:
            ungraded = play(questions, sampling, stream, batch)
            sampled()
            found = batch.grades()
        episodes = {key: graded(found.get(key)) for key, graded in ungraded.items()}
        grades = [episode.grade for _, episode in sorted(episodes.items())]
        if any(self.grader.rewards.values()) or any(grade.fault for grade in grades):
            check_failures(grades, self.grader.config.max_error_rate, _REMEDY)
        if sampling.trained and all(grade.timed_out for grade in grades):
            raise BrokenReward(
                f"All {len(grades)} responses of the step ran out of time, so they are hardly to "
                "blame. Mend what hangs, or raise `grading.timeout` or `env.timeout`."
            )
        groups = [
            Group(question.task, [episodes[place, sample] for sample in range(sampling.samples)])
            for place, question in enumerate(questions)
        ]
        if self.grader.config.timeout_reward == "auto":
            return lower_timeout_rewards(groups)
        return groups

    def _at_once(
        self,
        questions: Sequence[Question],
        sampling: Sampling,
        stream: tuple[int, ...],
        batch: GradingBatch,
    ) -> dict[SampleKey, _Ungraded]:
        requests = [Request(q.prompt_ids, (*stream, place)) for place, q in enumerate(questions)]
        sampled: dict[SampleKey, Trajectory] = {}

        def deliver(place: int, sample: int, t: Trajectory) -> None:
            sampled[place, sample] = t
            task = questions[place].task
            attempt = RewardInput(
                task, t.text, t.response_ids, t.finish, t.prompt_text, (), t.version
            )
            batch.add((place, sample), attempt)

        with self.sampler.session(sampling) as sample:
            sample(requests, deliver)
        return {key: partial(_lone_reply, t) for key, t in sampled.items()}

    def _in_turns(
        self,
        stage: EpisodeContext,
        questions: Sequence[Question],
        sampling: Sampling,
        stream: tuple[int, ...],
        batch: GradingBatch,
    ) -> dict[SampleKey, _Ungraded]:
        numbers = range(sampling.samples)
        tasks = {(place, n): q.task for place, q in enumerate(questions) for n in numbers}
        with self.sampler.session(sampling, turns=True) as sample:
            plays = run_episodes(stage, tasks, sample, stream, batch)
        return {key: play.episode for key, play in plays.items()}


def _lone_reply(trajectory: Trajectory, grade: Grade | None) -> Episode:
    return Episode([trajectory], grade or Grade(None), trajectory.finish)
