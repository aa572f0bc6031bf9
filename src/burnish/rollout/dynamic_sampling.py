"""Dynamic sampling: decides whether to complete a group, and how many more groups to start.

A group is *flat* if all its episodes have the same reward, or the same value of
`algorithm.dynamic_metric`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from burnish.types import Group


class Screening(NamedTuple):
    """The rule for adaptive group sizes.

    A group first samples only `samples` episodes. The rest are sampled only if the rewards of those
    first episodes differ.
    """

    samples: int
    is_flat: Callable[[Group], bool]

    def should_complete(self, group: Group) -> bool:
        """Return whether to sample the rest of `group`, because its first rewards differ."""
        return len(group.episodes) == self.samples and not self.is_flat(group)


class GroupRefill:
    """Decides how many groups to start, so that a step gets `wanted` groups with differing rewards.

    A *flat* group, whose rewards are all equal, is replaced as soon as it is graded. But a
    replacement may be flat too, and the step would wait for the longest such chain. So more groups
    are also started in advance, based on the fraction of groups that have not been flat.

    The final count does not depend on the order in which groups are graded. That fraction is
    measured only on the *leading* groups, which are those before the first ungraded one, and the
    count never decreases.
    """

    def __init__(self, wanted: int) -> None:
        self.total = wanted
        """How many groups should have been started by now."""
        self._wanted, self._flat = wanted, 0
        self._graded: dict[int, bool] = {}
        self._leading = self._useful_leading = 0

    def record(self, index: int, is_flat: bool) -> None:
        """Record whether a graded group is flat, and update `total`. `index` is its start order."""
        self._graded[index] = is_flat
        self._flat += is_flat
        self.total = max(self.total, self._wanted + self._flat)
        while self._leading in self._graded:
            self._useful_leading += not self._graded[self._leading]
            self._leading += 1
            if self._leading >= self._wanted > self._useful_leading:
                self.total = max(self.total, self._predict_total())

    def _predict_total(self) -> int:
        """Estimate how many groups the step needs, from the share of leading groups that are flat.

        The estimate is capped at the next multiple of `wanted`, where a batch of tasks ends.
        """
        end_of_batch = (self._leading // self._wanted + 1) * self._wanted
        if not self._useful_leading:
            return end_of_batch
        return min(math.ceil(self._wanted * self._leading / self._useful_leading), end_of_batch)
