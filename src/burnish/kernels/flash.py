"""The seam for kernels that attend over a whole packed tree in one call.

In depth-first order, query q sees key k if k <= q < reach[k], and k's position is in q's window.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.model.attention import AttentionMaskRule, AttentionSpec
from burnish.model.device import send
from burnish.model.prefix_tree import PrefixTree
from burnish.model.tree_attention import TreeLayout, sink_gradient


class VisibilityRanges(NamedTuple):
    """Who sees whom. Each [tokens], int32."""

    positions: Tensor
    reach: Tensor
    earliest: Tensor


class AttentionInputs(NamedTuple):
    """Each contiguous [tokens, heads or kv heads, dim]."""

    query: Tensor
    key: Tensor
    value: Tensor


class FlashLayout(TreeLayout):
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self._reach = send(torch.tensor(tree.token_reaches(), dtype=torch.int32), device)
        self._sights: dict[AttentionMaskRule, VisibilityRanges] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        by_token = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
        return _Attention.apply(*by_token, layer.sinks, layer, self).transpose(0, 1)[None]

    def sight(self, rule: AttentionMaskRule) -> VisibilityRanges:
        if rule not in self._sights:
            earliest = rule.earliest(self.positions, len(self.positions))
            self._sights[rule] = VisibilityRanges(self.positions.int(), self._reach, earliest.int())
        return self._sights[rule]

    def forward(
        self, inputs: AttentionInputs, layer: AttentionSpec, out: Tensor, lse: Tensor
    ) -> None:
        """Fill `out` [tokens, heads, value dim], and `lse` [heads, tokens]."""
        raise NotImplementedError

    def backward(
        self,
        inputs: AttentionInputs,
        layer: AttentionSpec,
        out: Tensor,
        lse: Tensor,
        grad: Tensor,
        pull: Tensor,
    ) -> AttentionInputs:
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
        layer: AttentionSpec,
        layout: FlashLayout,
    ) -> Tensor:
        tokens, heads, _ = query.shape
        out = query.new_empty(tokens, heads, value.shape[-1])
        lse = query.new_empty(heads, tokens, dtype=torch.float32)
        layout.forward(AttentionInputs(query, key, value), layer, out, lse)
        ctx.save_for_backward(query, key, value, sinks, out, lse)
        ctx.plan = layer, layout
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, sinks, out, lse = ctx.saved_tensors
        layer, layout = ctx.plan
        pull = torch.empty_like(lse)
        grads = layout.backward(AttentionInputs(*inputs), layer, out, lse, grad.contiguous(), pull)
        return *grads, None if sinks is None else sink_gradient(sinks, lse, pull), None, None
