"""Loss scaling, which keeps float16 gradients from underflowing (Micikevicius et al. 2018).

It has no state to save. The first scale is a function of the update's loss weights. If a gradient
overflows, `TorchLearner.update` runs again with a lower scale instead of skipping the batch.
"""

import math
from collections.abc import Sequence

import torch

from burnish.distributed.collectives import ParallelAxis
from burnish.types import Example

_TARGET_MEAN_WEIGHTS = (16, 1, 1 / 16, 1 / 256)
"""The mean loss weight per token after scaling, for the first attempt and each retry.

The range of float16 is 6e-8 to 65504.
"""


def choose_loss_scales(examples: Sequence[Example], world: ParallelAxis) -> list[float]:
    """Return the loss scales to try in turn. All ranks must call this, and get the same result.

    The scales are powers of two, so scaling adds no rounding error. A loss without per-token
    weights, such as DPO's, is taken to be a mean over its examples.
    """
    weights = [x.signals.weight for x in examples if hasattr(x.signals, "weight")]
    own = [len(examples), sum(map(len, weights)), sum(x.abs().sum().item() for x in weights)]
    count, tokens, total = world.sum(torch.tensor(own, dtype=torch.float64)).tolist()
    inverse_weight = tokens / total if 0 < total < math.inf else max(1, count)
    return [2.0 ** round(math.log2(inverse_weight)) * weight for weight in _TARGET_MEAN_WEIGHTS]
