"""Loss aggregation: the weight of each token in an update's loss (verl's `loss_agg_mode`).

Each function maps the episode lengths, [episodes], to the weight of each episode's tokens,
[episodes]. Weights are fixed before the update is split, so no split changes the gradient.
"""

import torch
from torch import Tensor


def token_mean(lengths: Tensor) -> Tensor:
    """Average over all tokens, so that every token has the same weight."""
    return torch.ones_like(lengths) / lengths.sum()


def sequence_mean(lengths: Tensor) -> Tensor:
    """Average within each episode, then over episodes, so that length does not matter."""
    return 1 / (len(lengths) * lengths)


def sequence_sum(lengths: Tensor) -> Tensor:
    """Sum within each episode, then average over episodes."""
    return torch.ones_like(lengths) / len(lengths)


def constant(lengths: Tensor, longest: int) -> Tensor:
    """Dr. GRPO: sum within each episode, divide by the length limit, and average over episodes."""
    return torch.ones_like(lengths) / (len(lengths) * longest)
