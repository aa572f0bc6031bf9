"""Which tasks a step asks. That depends on the step alone, so a resume has no place to restore."""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from burnish.data.lengths import PromptLengthFilter
from burnish.data.sources import DataSource
from burnish.errors import UserError
from burnish.types import Question, Task

_MOST_SKIPPED = 10_000


class TaskBatch(NamedTuple):
    questions: list[Question]
    skipped: int
    """Overlong prompts that came up, and gave their places to others."""


class TaskSampler:
    """A *lane* is walked one pass after another. Each weighted source is one; else all are one."""

    def __init__(
        self, sources: Sequence[DataSource], fitter: PromptLengthFilter, seed: int | None
    ) -> None:
        """With no `seed`, tasks are not shuffled."""
        weighted = any(source.config.weight for source in sources)
        self._lanes = [[source] for source in sources] if weighted else [list(sources)]
        self._weights = [source.config.weight or 1 for source in sources] if weighted else [1]
        self._fitter = fitter
        self._seed = seed

    def ask(self, step: int, count: int) -> TaskBatch:
        """Steps count from 1."""
        questions, skipped = [], 0
        for lane, turn in interleave(self._weights, (step - 1) * count, count):
            total = sum(map(len, self._lanes[lane]))
            index = task_at(turn, total, self._seed, lane)
            stand_ins = np.random.default_rng([self._seed or 0, lane, turn])
            while not (question := self._question(lane, index)):
                index, skipped = int(stand_ins.integers(total)), skipped + 1
                if skipped > _MOST_SKIPPED * count:
                    raise UserError("Hardly any prompt fits the limit. Raise it, or shorten them.")
            questions.append(question)
        return TaskBatch(questions, skipped)

    def _question(self, lane: int, index: int) -> Question | None:
        return self._fitter.fit(next(self._fitter.questions([_task(self._lanes[lane], index)])))


def _task(sources: Sequence[DataSource], index: int) -> Task:
    first, *rest = sources
    return first[index] if index < len(first) else _task(rest, index - len(first))


def interleave(weights: Sequence[float], start: int, count: int) -> list[tuple[int, int]]:
    """For `count` places from `start`: whose turn it is, and how many turns that one has had.

    Turn k of a lane of weight w falls at the time (k + 1/2) / w. So any stretch of places is shared
    in close to the weights' proportions.
    """
    shares = [Fraction(str(weight)) for weight in weights]
    safe = [max(0, int(start * share / sum(shares)) - len(shares)) for share in shares]
    due = [((turn + Fraction(1, 2)) / shares[lane], lane, turn) for lane, turn in enumerate(safe)]
    heapq.heapify(due)
    turns = []
    for _ in range(start + count - sum(safe)):
        time, lane, turn = due[0]
        turns.append((lane, turn))
        heapq.heapreplace(due, (time + 1 / shares[lane], lane, turn + 1))
    return turns[len(turns) - count :]


def task_at(turn: int, total: int, seed: int | None, lane: int = 0) -> int:
    """Which of a lane's `total` tasks has its `turn`. Each pass has an order of its own."""
    epoch, place = divmod(turn, total)
    return place if seed is None else int(_shuffled(total, seed, epoch, lane)[place])


@lru_cache(maxsize=16)
def _shuffled(total: int, seed: int, epoch: int, lane: int) -> NDArray[np.uint32]:
    return np.random.default_rng([seed, epoch, lane]).permutation(total).astype(np.uint32)
