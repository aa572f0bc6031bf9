"""Which groups dynamic sampling puts aside."""

from burnish.errors import UserError
from burnish.types import Group


def is_flat(group: Group, metric: str) -> bool:
    """Return whether all graded episodes have the same `metric`, so dynamic sampling drops them.

    As in verl, a reward function that returns only a number supplies that number for any metric.
    """
    if metric == "reward":
        return group.flat
    grades = [episode.grade for episode in group.episodes if episode.grade.reward is not None]
    names = {name for grade in grades for name in grade.metrics}
    if names and metric not in names:
        raise UserError(
            f"`algorithm.dynamic_metric` is {metric}, but on {group.task.origin} the reward "
            f"returned only these metrics: {', '.join(sorted(names))}."
        )
    return len({grade.metrics.get(metric, grade.reward) for grade in grades}) < 2
