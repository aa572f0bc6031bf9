"""The built-in task sampler, which prefers the tasks whose responses get different rewards.

A task's learning signal grows with the variance of its rewards. For a pass rate p, the variance is
p (1 - p), which is 0 for a task that is always solved or always failed. Estimating the variance
itself, and not p, also covers rewards that are not 0 or 1.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CANDIDATES_PER_TASK = 16
"""How many random candidates are considered for each task to choose. This bounds the number of
dataset rows that a step reads."""
_TASK_DECAY, _CATEGORY_DECAY = 0.5, 0.9
"""The decay factors of a task's and a category's moving average, applied once per new group."""
_TASK_PRIOR, _CATEGORY_PRIOR = 0.25, 1.0
"""Pseudo-counts, in groups. They shrink a task's estimate toward its category's estimate, and a
category's toward the estimate for all tasks."""


def choose_by_variance(
    tasks: Sequence[Mapping[str, Any]],
    count: int,
    rng: np.random.Generator,
    state: dict[str, Any],
    results: Sequence[Mapping[str, Any]],
    chosen: Sequence[int],
    log_metric: Callable[[str, float], None],
    explore: float = 0.1,
    group_by: str | None = None,
) -> NDArray[np.int64]:
    """Choose `count` tasks, each with a probability proportional to its reward variance.

    `explore` is the share of the probability that is spread evenly. Tasks with the same value in
    the column `group_by` form a category, and share what is learned about them.
    """
    history = _VarianceHistory(state, len(tasks))
    categories = _read_categories(tasks, [x["index"] for x in results], group_by)
    for result, category in zip(results, categories, strict=True):
        history.record(result["index"], category, result["rewards"])

    size = min(len(tasks), _CANDIDATES_PER_TASK * count + len(chosen))
    candidates = rng.choice(len(tasks), size, replace=False)
    if len(unused := candidates[~np.isin(candidates, chosen)]) >= count:
        candidates = unused
    categories = _read_categories(tasks, candidates.tolist(), group_by)
    if group_by and all(category is None for category in categories):
        columns = ", ".join(tasks[int(candidates[0])])
        raise ValueError(f"the tasks have no column `{group_by}` to group by. They have {columns}")
    variances = history.estimate(candidates, categories)
    uniform = np.full(len(candidates), 1 / len(candidates))
    preferred = variances / variances.sum() if variances.any() else uniform
    weights = (1 - explore) * preferred + explore * uniform
    indices = rng.choice(candidates, count, replace=count > len(candidates), p=weights)

    log_metric("seen", history.is_seen.mean())
    log_metric("revisits", history.is_seen[indices].mean())
    log_metric("effective_share", 1 / (len(weights) * np.square(weights).sum()))
    return indices


class _VarianceHistory:
    """Moving averages of the within-group reward variance: per task, per category and overall.

    Each average is stored in the task sampler's `state` as a decayed sum of variances and a decayed
    count.
    """

    def __init__(self, state: dict[str, Any], size: int) -> None:
        self._tasks = state.setdefault("tasks", np.zeros((2, size)))
        self._categories = state.setdefault("categories", {})
        self._overall = state.setdefault("overall", np.zeros(2))

    @property
    def is_seen(self) -> NDArray[np.bool_]:
        """Whether each task has had a result."""
        return np.greater(self._tasks[1], 0)

    def record(self, index: int, category: str | None, rewards: Sequence[float | None]) -> None:
        """Add a group's reward variance, which is 0 with fewer than two graded responses."""
        graded = [reward for reward in rewards if reward is not None]
        group = np.array([np.var(graded, ddof=1) if len(set(graded)) > 1 else 0, 1])
        self._tasks[:, index] = _TASK_DECAY * self._tasks[:, index] + group
        self._overall[:] = _CATEGORY_DECAY * self._overall + group
        earlier = np.array(self._categories.get(category, (0, 0)))
        self._categories[category] = (_CATEGORY_DECAY * earlier + group).tolist()

    def estimate(
        self, indices: NDArray[np.int64], categories: Sequence[str | None]
    ) -> NDArray[np.float64]:
        """Estimate the reward variance of the tasks at `indices`.

        A task with few results gets an estimate close to that of its category.
        """
        overall = self._overall[0] / max(self._overall[1], 1)
        sums, counts = np.array([self._categories.get(name, (0, 0)) for name in categories]).T
        prior = (sums + _CATEGORY_PRIOR * overall) / (counts + _CATEGORY_PRIOR)
        sums, counts = self._tasks[:, indices]
        return np.divide(sums + _TASK_PRIOR * prior, counts + _TASK_PRIOR, dtype=np.float64)


def _read_categories(
    tasks: Sequence[Mapping[str, Any]], indices: Sequence[int], column: str | None
) -> list[str | None]:
    """Return each task's value in `column` as text, or None if it has none."""
    values = (tasks[index].get(column) if column else None for index in indices)
    return [None if value is None else str(value) for value in values]
