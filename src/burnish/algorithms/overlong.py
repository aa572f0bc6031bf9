"""DAPO's soft penalty for a response that nears its limit."""

from dataclasses import replace

from burnish.config.algorithm import AlgorithmConfig
from burnish.types import Episode, Group


def overlong_penalty(length: int, longest: int, config: AlgorithmConfig) -> float:
    """min(0, -f (L - (Lmax - B)) / B)"""
    if config.overlong_buffer is None:
        return 0.0
    buffer = max(1, longest // 5) if config.overlong_buffer == "auto" else config.overlong_buffer
    return min(0.0, -config.overlong_penalty * (length - (longest - buffer)) / buffer)


def apply_overlong_penalty(group: Group, longest: int, config: AlgorithmConfig) -> Group:
    """With each episode's penalty in its reward."""

    def paying(episode: Episode) -> Episode:
        if episode.grade.reward is None:
            return episode
        length = episode.tokens
        if episode.counts and episode.trajectories:  # the limit is on all of its context
            last = episode.trajectories[-1]
            length = len(last.prompt_ids) + len(last.response_ids)
        reward = episode.grade.reward + overlong_penalty(length, longest, config)
        return replace(episode, grade=replace(episode.grade, reward=reward))

    return replace(group, episodes=list(map(paying, group.episodes)))
