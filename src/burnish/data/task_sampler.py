"""Choosing the tasks of each training step.

The choice depends only on the seed and the step number, so a checkpoint needs no data loader state.
`training/custom_task_sampler.py` lets the user choose instead.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from burnish.data.lengths import PromptLengthFilter
from burnish.data.position import DataPosition, decode_mask, encode_mask
from burnish.data.sources import DataSource
from burnish.errors import UserError
from burnish.types import Metrics, Task, TokenizedTask

_MAX_SKIPPED_PER_TASK = 10_000


class TaskBatch(NamedTuple):
    """The tokenized tasks of one step."""

    tasks: list[TokenizedTask]
    skipped: int
    """How many overlong prompts were replaced by other tasks."""


class TaskSampler:
    """Picks each step's training tasks, mixing the sources by weight.

    Tasks come from queues that repeat endlessly, with a new shuffle for each epoch. If any source
    has a weight, each source is its own queue. Otherwise all the sources form one queue.
    """

    def __init__(
        self, sources: Sequence[DataSource], length_filter: PromptLengthFilter, seed: int | None
    ) -> None:
        """With no `seed`, tasks are not shuffled."""
        weighted = any(source.config.weight for source in sources)
        self._queues = [[source] for source in sources] if weighted else [list(sources)]
        self._weights = [source.config.weight or 1 for source in sources] if weighted else [1]
        self._sources, self._length_filter = sources, length_filter
        self._seed = seed
        self.start_at(DataPosition())

    def start_at(self, start: DataPosition) -> None:
        """Read the tasks from `start` on, as a forked run does."""
        self._start = start
        self._first_epochs: dict[int, NDArray[np.uint32]] = {}
        for queue, text in enumerate(start.already_read):
            order = self._order(queue, start.epoch)
            self._first_epochs[queue] = order[~decode_mask(text, len(order))[order]]

    def position_after(self, parent: "TaskSampler", step: int, count: int) -> DataPosition:
        """Return where a forked run continues, after `parent` has read `step` batches.

        `count` is the parent's number of tasks per batch. With the same tasks, weights and seed,
        the fork continues the parent's order. Otherwise, its first epoch leaves out the prompts
        that the parent has read in the parent's current epoch.
        """
        offset = parent._offset(step + 1, count)
        if self._describe_order() == parent._describe_order():
            return parent._start.model_copy(update={"step": step, "offset": offset})
        read: list[DataSource] = []
        last_epoch = 0
        for queue, position in enumerate(_queue_positions(parent._weights, offset)):
            sources = parent._queues[queue]
            epoch, remaining = parent._rest_of_epoch(queue, position)
            is_read = np.ones(sum(map(len, sources)), bool)
            is_read[remaining] = False
            masks = np.split(is_read, np.cumsum(list(map(len, sources)))[:-1])
            read += map(DataSource.where, sources, masks)
            last_epoch = max(last_epoch, epoch)
        by_queue = (np.concatenate([x.trained_on_mask(read) for x in q]) for q in self._queues)
        already_read = tuple(map(encode_mask, by_queue))
        return DataPosition(step=step, epoch=last_epoch + 1, already_read=already_read)

    def batch_at(self, step: int, count: int, refills: int = 0) -> TaskBatch:
        """Return `count` tasks for `step`, which counts from 1.

        `refills` is how many extra batches dynamic sampling has read before this one.
        """
        tasks, skipped = [], 0
        for queue, position in self._slots(step + refills, count):
            index = int(self._rest_of_epoch(queue, position)[1][0])
            tokenized, _, misses = self._fit(queue, position, index)
            tasks.append(tokenized)
            skipped += misses
        return TaskBatch(tasks, skipped)

    def finish_step(self, step: int, rewards: Sequence[list[float | None]]) -> Metrics:
        """Note that `step` has been trained on, and return the sampler's metrics for it.

        `rewards` are those of the step's tasks, in order.
        """
        return {}

    def save(self, folder: Path) -> None:
        """Save the sampler's state as of the last finished step. This base class has no state."""

    def restore(self, folder: Path) -> None:
        """Load the state that `save` wrote."""

    def _slots(self, number: int, count: int) -> list[tuple[int, int]]:
        """Return the (queue, position) of each task in batch `number`, which counts from 1."""
        return interleave(self._weights, self._offset(number, count), count)

    def _fit(self, queue: int, position: int, index: int) -> tuple[TokenizedTask, int, int]:
        """Tokenize a queue's task. An overlong one is replaced by a random task of that queue.

        Returns the task, its index, and how many tasks were skipped.
        """
        sources, length_filter = self._queues[queue], self._length_filter
        replacements = np.random.default_rng([self._seed or 0, queue, position])
        for skipped in range(_MAX_SKIPPED_PER_TASK):
            tokenized = next(length_filter.tokenize([task_in(sources, index)]))
            if fitted := length_filter.fit(tokenized):
                return fitted, index, skipped
            index = int(replacements.integers(sum(map(len, sources))))
        raise UserError(
            "Almost every training prompt is over the token limit. Raise the limit, or shorten "
            "the prompts."
        )

    def _offset(self, step: int, count: int) -> int:
        """Return the index, in the merged order of the queues, of the first task of `step`."""
        return self._start.offset + (step - 1 - self._start.step) * count

    def _rest_of_epoch(self, queue: int, position: int) -> tuple[int, NDArray[np.uint32]]:
        """Return the epoch at a queue's `position`, and the indices of its tasks from there on."""
        total = sum(map(len, self._queues[queue]))
        if (first := self._first_epochs.get(queue)) is not None:
            if position < len(first):
                return self._start.epoch, first[position:]
            position += total - len(first)
        epoch, offset = divmod(self._start.epoch * total + position, total)
        return epoch, self._order(queue, epoch)[offset:]

    def _order(self, queue: int, epoch: int) -> NDArray[np.uint32]:
        return epoch_order(sum(map(len, self._queues[queue])), self._seed, epoch, queue)

    def _describe_order(self) -> object:
        """Return a value that is equal for two samplers with the same prompts in the same order."""
        return self._prompt_digests(), self._weights, self._seed

    def _prompt_digests(self) -> list[bytes]:
        """Return the joined digests of each queue's prompts."""
        return [b"".join(source.digests.tobytes() for source in queue) for queue in self._queues]


def task_in(sources: Sequence[DataSource], index: int) -> Task:
    """Return the task at `index` in the concatenation of `sources`."""
    first, *rest = sources
    return first[index] if index < len(first) else task_in(rest, index - len(first))


def interleave(weights: Sequence[float], start: int, count: int) -> list[tuple[int, int]]:
    """Merge weighted queues, and return `count` entries of the merged order from index `start`.

    Each entry is (queue, position in that queue). This is weighted fair queuing: item k of a queue
    with weight w is due at time (k + 1/2) / w, so every interval is divided almost in proportion to
    the weights.
    """
    shares = [Fraction(str(weight)) for weight in weights]
    # Skip the items that are certainly due before `start`, so the cost does not grow with the step.
    consumed = [max(0, int(start * share / sum(shares)) - len(shares)) for share in shares]
    due = [
        ((position + Fraction(1, 2)) / shares[queue], queue, position)
        for queue, position in enumerate(consumed)
    ]
    heapq.heapify(due)
    schedule = []
    for _ in range(start + count - sum(consumed)):
        time, queue, position = due[0]
        schedule.append((queue, position))
        heapq.heapreplace(due, (time + 1 / shares[queue], queue, position + 1))
    return schedule[len(schedule) - count :]


def _queue_positions(weights: Sequence[float], start: int) -> list[int]:
    """Count each queue's items before index `start` of the order that `interleave` gives."""
    shares = [Fraction(str(weight)) for weight in weights]
    ((due, position),) = interleave(weights, start, 1)
    bounds = [(position + Fraction(1, 2)) / shares[due] * x - Fraction(1, 2) for x in shares]
    # Of items that are due at the same time, the one from the earlier queue comes first.
    return [math.floor(x) + 1 if queue < due else math.ceil(x) for queue, x in enumerate(bounds)]


@lru_cache(maxsize=2048)
def epoch_order(total: int, seed: int | None, epoch: int, queue: int) -> NDArray[np.uint32]:
    """Return the order of a queue's `total` tasks in one epoch. Each epoch is shuffled anew."""
    if seed is None:
        return np.arange(total, dtype=np.uint32)
    return np.random.default_rng([seed, epoch, queue]).permutation(total).astype(np.uint32)
