"""DAPO's additions to GRPO: the group filter of dynamic sampling, and the overlong penalty."""

from dataclasses import replace

from burnish.config.algorithm import AlgorithmConfig
from burnish.errors import UserError
from burnish.types import Episode, Group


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


def overlong_penalty(length: int, max_tokens: int, config: AlgorithmConfig) -> float:
    """Return the soft length penalty: min(0, -f (L - (Lmax - B)) / B).

    L is `length`, Lmax is `max_tokens`, B is `overlong_buffer` and f is `overlong_penalty`.
    """
    if config.overlong_buffer is None:
        return 0.0
    buffer = max(1, max_tokens // 5) if config.overlong_buffer == "auto" else config.overlong_buffer
    return min(0.0, -config.overlong_penalty * (length - (max_tokens - buffer)) / buffer)


def apply_overlong_penalty(group: Group, max_tokens: int, config: AlgorithmConfig) -> Group:
    """Return the group with each episode's length penalty added to its reward."""

    def penalize(episode: Episode) -> Episode:
        if episode.grade.reward is None:
            return episode
        length = episode.tokens
        if episode.counts and episode.trajectories:
            # A multi-turn episode's limit applies to its whole context.
            last = episode.trajectories[-1]
            length = len(last.prompt_ids) + len(last.response_ids)
        reward = episode.grade.reward + overlong_penalty(length, max_tokens, config)
        return replace(episode, grade=replace(episode.grade, reward=reward))

    return replace(group, episodes=list(map(penalize, group.episodes)))
