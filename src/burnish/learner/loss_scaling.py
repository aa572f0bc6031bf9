"""Loss scaling, which keeps float16 gradients from underflowing (Micikevicius et al. 2018).

Each update computes its first scale from its loss weights, so a checkpoint needs no scaler state.
If a gradient overflows, `TorchLearner.update` runs again with a lower scale instead of skipping the
batch. A loop that the user writes with `burnish.Policy` cannot be rerun. There the optimizer step
is skipped, and `ScaleBackoff` lowers the scale for later steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from burnish.distributed.collectives import ParallelAxis
from burnish.types import Example

_TARGET_MEAN_WEIGHTS = (16, 1, 1 / 16, 1 / 256)
"""The mean loss weight per token after scaling, for the first attempt and each retry.

The range of float16 is 6e-8 to 65504.
"""
_GROWTH_INTERVAL = 100
"""The number of consecutive finite steps after which a lowered loss scale is raised again."""


@dataclass
class ScaleBackoff:
    """Chooses a lower loss scale after an overflow, and a higher one after many finite steps."""

    index: int = 0
    """Which scale to use, as an index into the list from `choose_loss_scales`. 0 is the largest."""
    _finite_steps: int = 0

    def update(self, overflowed: bool) -> None:
        """Record whether an optimizer step overflowed, and adjust the scale if needed."""
        self._finite_steps += 1
        if overflowed:
            self.index, self._finite_steps = min(self.index + 1, len(_TARGET_MEAN_WEIGHTS) - 1), 0
        elif self._finite_steps == _GROWTH_INTERVAL:
            self.index, self._finite_steps = max(self.index - 1, 0), 0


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
