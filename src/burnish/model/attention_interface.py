"""The seam between a model's attention layers and us. The adapter calls it; layouts fill it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from burnish.model.attention_blocks import ScoreTransform


@dataclass(frozen=True)
class AttentionMaskRule:
    """The model's own word on which positions of one sequence see which: windows, chunks."""

    sees: Callable[[Tensor, Tensor], Tensor]
    """From positions of queries and of keys, which broadcast together, to a boolean mask."""
    causal: bool
    """Known to be `key <= query` and no more, so that it need not be evaluated."""

    def earliest(self, positions: Tensor, longest: int) -> Tensor:
        """The first position that each of `positions` sees, if it sees all from there to itself.

        Kernels take a rule in this form. Found by bisection, for positions under `longest`.
        """
        if self.causal:
            return torch.zeros_like(positions)
        first = positions
        for power in reversed(range(longest.bit_length())):
            further = (first - 2**power).clamp_min(0)
            first = torch.where(self.sees(positions, further), further, first)
        return first


@dataclass(frozen=True)
class AttentionSpec:
    """How one attention layer attends."""

    scoring: ScoreTransform
    rule: AttentionMaskRule
    sinks: Tensor | None


class AttentionLayout(Protocol):
    """Knows, for one forward pass, which sequence each token of the row belongs to."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        """From [1, heads or kv heads, tokens, dim], after RoPE, to [1, heads, tokens, dim]."""
