"""DAPO's soft penalty for a response that nears its limit."""

from dataclasses import replace

from burnish.config.algorithm import AlgorithmConfig
from burnish.types import Episode, Group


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
