"""One linear layer's kept outputs, and the check that lets them stand in for its product.

Nothing is taken on trust: for a few random vectors r, a kept row y must satisfy
y.r = x.(W'r) + bias.r, where x is the learner's own input (Freivalds' check). A row that does not
is computed. So a fault in the sampler beyond the tolerance reaches no gradient, and still shows as
a mismatch.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model import matmul
from burnish.types import Metrics

TOLERANCE = 2e-5
"""Of the check, relative to the row's norm."""
_VECTORS = 8
"""A row that is off by ten times the tolerance passes with a chance of about 3e-7."""


@dataclass
class ReuseStats:
    """Multiplications that were asked for, and those that were looked up."""

    asked: int = 0
    reused: int = 0

    def metrics(self) -> Metrics:
        return {"reused_products": self.reused / self.asked} if self.asked else {}


class LayerActivations:
    """One linear layer's outputs, a row for each token, in the order of their passes."""

    def __init__(self, layer: nn.Linear, outputs: Tensor, tally: ReuseStats) -> None:
        self.weight, self.bias, self.filled = layer.weight, layer.bias, 0
        self._outputs = outputs
        self._tally = tally
        self._vectors = _random_vectors(layer.out_features)
        self._images = torch.empty(_VECTORS, layer.in_features)
        self._offsets = torch.zeros(_VECTORS)

    def reserve(self, rows: range) -> Tensor | None:
        """Where the outputs of `rows` go. A layer that has missed a pass keeps no more."""
        if rows.start != self.filled or not rows:
            return None
        self.filled = rows.stop
        return self._outputs[rows.start : rows.stop]

    def recall(self, rows: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
        """x W' + bias for x [n, features], from those of `rows` [n] that pass the check."""
        good = (rows >= 0) & (rows < self.filled)
        self._tally.asked += len(x) * self.weight.numel()
        if len(x) != len(rows) or not good.any():
            return matmul.linear(x, self.weight, self.bias, out)
        y = torch.index_select(self._outputs, 0, rows * good, out=out)
        seen = matmul.linear(y, self._vectors, None)
        error = seen - matmul.linear(x, self._images, self._offsets)
        good &= error.norm(dim=1) < TOLERANCE * seen.norm(dim=1)
        reused = int(good.sum())
        self._tally.reused += reused * self.weight.numel()
        if reused < len(y):
            y[~good] = matmul.linear(x[~good], self.weight, self.bias)
        return y

    @torch.no_grad()
    def read_weights(self) -> None:
        """Call this before each pass. It allocates nothing that would outlast the activations."""
        torch.mm(self._vectors, self.weight, out=self._images)
        if self.bias is not None:
            torch.mv(self._vectors, self.bias, out=self._offsets)

    def forward(self, rows: Tensor, x: Tensor) -> Tensor:
        """`recall` as the layer's `forward`, with the usual backward pass."""
        y = _Recalled.apply(x.flatten(0, -2), self.weight, self.bias, self, rows)
        return y.unflatten(0, x.shape[:-1])


@cache
def _random_vectors(width: int) -> Tensor:
    return torch.randn(_VECTORS, width, generator=torch.Generator().manual_seed(0))


class _Recalled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        track: LayerActivations,
        rows: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        return track.recall(rows, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias, *_ = ctx.needs_input_grad
        return (
            grad @ weight if of_x else None,
            grad.T @ x if of_weight else None,
            grad.sum(0) if of_bias else None,
            None,
            None,
        )
