"""From questions to graded groups."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from burnish.errors import BrokenReward
from burnish.rewards.calling import Reward
from burnish.rewards.grading import grade
from burnish.types import Grade, Group, Question, Request, Sampler, Sampling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collector:
    sampler: Sampler
    rewards: Sequence[Reward]
    max_error_rate: float

    def collect(
        self, questions: Sequence[Question], sampling: Sampling, stream: tuple[int, ...]
    ) -> list[Group]:
        """A response's random numbers depend on `stream`, its question's place, and its own."""
        requests = [Request(q.prompt_ids, (*stream, place)) for place, q in enumerate(questions)]
        tasks = [question.task for question in questions]
        sampled = list(zip(tasks, self.sampler.sample(requests, sampling), strict=True))
        grades = grade(self.rewards, [(task, t) for task, group in sampled for t in group])
        self._check(grades)
        rest = iter(grades)
        return [Group(task, group, list(islice(rest, len(group)))) for task, group in sampled]

    def _check(self, grades: Sequence[Grade]) -> None:
        if errors := [g.error for g in grades if g.error]:
            finding = f"The reward failed on {len(errors)} of {len(grades)} responses. {errors[0]}"
            if len(errors) > self.max_error_rate * len(grades):
                raise BrokenReward(
                    f"{finding} Mend it and start the same run again, or raise "
                    "`grading.max_error_rate`."
                )
            log.warning("%s They are left out.", finding)
        elif all(g.reward is None for g in grades):
            log.warning("The reward returned None for all %d responses.", len(grades))
