"""Tasks as tokens: which fit the limit, and which a step asks."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from burnish.errors import UserError
from burnish.types import Question, Task, TokenIds

log = logging.getLogger(__name__)


class Limit(NamedTuple):
    tokens: int
    source: str
    """What set it, for messages."""


def make_questions(
    tasks: Sequence[Task],
    prompts: Sequence[TokenIds],
    limit: Limit | None,
    overlong: Literal["drop", "error"],
    kind: str,
) -> list[Question]:
    """A prompt is kept whole or not at all: a cut one would ask something else."""
    questions = [Question(task, ids) for task, ids in zip(tasks, prompts, strict=True)]
    if empty := next((question for question in questions if not question.prompt_ids), None):
        raise UserError(f"{empty.task.origin}: the prompt has no tokens. Remove the row.")
    if limit is None:
        return questions
    over = [question for question in questions if len(question.prompt_ids) > limit.tokens]
    if not over:
        return questions
    finding = (
        f"{len(over)} of {len(questions)} {kind} prompts are over the limit of {limit.tokens} "
        f"tokens ({limit.source}), such as {over[0].task.origin} with {len(over[0].prompt_ids)}."
    )
    if len(over) == len(questions):
        raise UserError(f"{finding} That leaves none: raise the limit, or shorten them.")
    if overlong == "error":
        raise UserError(f"{finding} Raise the limit, or set data.overlong=drop.")
    log.warning("%s They are dropped.", finding)
    return [question for question in questions if len(question.prompt_ids) <= limit.tokens]


def step_order(total: int, per_step: int, step: int, seed: int | None) -> list[int]:
    """Which of `total` tasks `step` (from 1) asks. With no `seed` they are not shuffled.

    Steps walk through one pass after another. That depends on the step alone, so a resumed run
    has no position to restore.
    """
    places = (divmod(n, total) for n in range((step - 1) * per_step, step * per_step))
    return [i if seed is None else int(_shuffled(total, seed, epoch)[i]) for epoch, i in places]


@lru_cache(maxsize=2)
def _shuffled(total: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(total)
