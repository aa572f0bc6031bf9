"""Which groups dynamic sampling puts aside."""

from burnish.types import Group


def is_flat(group: Group, metric: str) -> bool:
    """Whether all graded episodes have the same `metric`. Without one, their reward is used."""
    if metric == "reward":
        return group.flat
    grades = [episode.grade for episode in group.episodes if episode.grade.reward is not None]
    return len({grade.metrics.get(metric, grade.reward) for grade in grades}) < 2
