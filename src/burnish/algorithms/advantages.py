"""From a group's rewards to each response's advantage."""

import statistics
from collections.abc import Sequence


def group_advantages(rewards: Sequence[float | None]) -> list[float]:
    """GRPO's (r - mean) / (sample std + 1e-6), exactly 0 when the rewards are all the same.

    A response with no reward is left out of the mean and the std, and gets 0.
    """
    judged = [reward for reward in rewards if reward is not None]
    if len(set(judged)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.mean(judged), statistics.stdev(judged) + 1e-6
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]
