"""The seam for kernels that attend over a whole packed tree in one call.

In depth-first order, query q sees key k if k <= q < reach[k], and k's position is in q's window.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.model.attention import TreeLayout, sink_gradient
from burnish.model.device import send
from burnish.model.layout import Layer, Rule
from burnish.model.tree import Tree


class Sight(NamedTuple):
    """Who sees whom. Each [tokens], int32."""

    positions: Tensor
    reach: Tensor
    earliest: Tensor


class Inputs(NamedTuple):
    """Each contiguous [tokens, heads or kv heads, dim]."""

    query: Tensor
    key: Tensor
    value: Tensor


class FlashLayout(TreeLayout):
    def __init__(self, tree: Tree, device: torch.device) -> None:
        super().__init__(tree, device)
        self._reach = send(torch.tensor(tree.token_reaches(), dtype=torch.int32), device)
        self._sights: dict[Rule, Sight] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        by_token = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
        return _Attention.apply(*by_token, layer.sinks, layer, self).transpose(0, 1)[None]

    def sight(self, rule: Rule) -> Sight:
        if rule not in self._sights:
            earliest = rule.earliest(self.positions, len(self.positions))
            self._sights[rule] = Sight(self.positions.int(), self._reach, earliest.int())
        return self._sights[rule]

    def forward(self, inputs: Inputs, layer: Layer, out: Tensor, lse: Tensor) -> None:
        """Fill `out` [tokens, heads, value dim], and `lse` [heads, tokens]."""
        raise NotImplementedError

    def backward(
        self, inputs: Inputs, layer: Layer, out: Tensor, lse: Tensor, grad: Tensor, pull: Tensor
    ) -> Inputs:
        """The gradients of the inputs. Fills `pull` [heads, tokens] with each grad . out."""
        raise NotImplementedError


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        layer: Layer,
        layout: FlashLayout,
    ) -> Tensor:
        tokens, heads, _ = query.shape
        out = query.new_empty(tokens, heads, value.shape[-1])
        lse = query.new_empty(heads, tokens, dtype=torch.float32)
        layout.forward(Inputs(query, key, value), layer, out, lse)
        ctx.save_for_backward(query, key, value, sinks, out, lse)
        ctx.plan = layer, layout
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, sinks, out, lse = ctx.saved_tensors
        layer, layout = ctx.plan
        pull = torch.empty_like(lse)
        grads = layout.backward(Inputs(*inputs), layer, out, lse, grad.contiguous(), pull)
        return *grads, None if sinks is None else sink_gradient(sinks, lse, pull), None, None
