"""Decides what more to sample as groups are graded: the rest of a group, or further groups."""

import math
from collections.abc import Callable
from typing import NamedTuple

from burnish.types import Group


class Screening(NamedTuple):
    """Adaptive group sizes: a group is completed only if its first `samples` episodes differ."""

    samples: int
    is_flat: Callable[[Group], bool]

    def should_complete(self, group: Group) -> bool:
        """Return whether `group` has only its first episodes so far, and these differ."""
        return len(group.episodes) == self.samples and not self.is_flat(group)


class GroupRefill:
    """Counts the groups to start, so that `wanted` of them are not flat.

    Each flat group is replaced at once. With that alone, a step would wait for its longest chain
    of replacements. So it also starts as many groups as the share of useful ones predicts.

    The final count does not depend on the order in which groups are graded, because the prediction
    uses only the leading groups that are all graded, and the count never falls.
    """

    def __init__(self, wanted: int) -> None:
        self.total = wanted
        """How many groups should have been started by now."""
        self._wanted, self._flat = wanted, 0
        self._graded: dict[int, bool] = {}
        self._leading = self._useful_leading = 0

    def record(self, index: int, is_flat: bool) -> None:
        """Take account of the group that was started as number `index`, from 0."""
        self._graded[index] = is_flat
        self._flat += is_flat
        self.total = max(self.total, self._wanted + self._flat)
        while self._leading in self._graded:
            self._useful_leading += not self._graded[self._leading]
            self._leading += 1
            if self._leading >= self._wanted > self._useful_leading:
                self.total = max(self.total, self._predict_total())

    def _predict_total(self) -> int:
        """Extrapolate from the leading groups, but not beyond the next batch of tasks."""
        end_of_batch = (self._leading // self._wanted + 1) * self._wanted
        if not self._useful_leading:
            return end_of_batch
        return min(math.ceil(self._wanted * self._leading / self._useful_leading), end_of_batch)
