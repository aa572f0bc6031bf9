"""From the lengths of an update's episodes, [episodes], to the weight of each token of each.

The weights are fixed before the update is split, so no split changes its gradient.
"""

import torch
from torch import Tensor


def token_mean(lengths: Tensor) -> Tensor:
    return torch.ones_like(lengths) / lengths.sum()


def sequence_mean(lengths: Tensor) -> Tensor:
    """Each episode counts the same, however long it is."""
    return 1 / (len(lengths) * lengths)


def sequence_sum(lengths: Tensor) -> Tensor:
    return torch.ones_like(lengths) / len(lengths)


def constant(lengths: Tensor, longest: int) -> Tensor:
    """Dr. GRPO: as if every episode ran to the limit."""
    return torch.ones_like(lengths) / (len(lengths) * longest)
