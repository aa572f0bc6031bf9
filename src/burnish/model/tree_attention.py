"""Attention over a prefix tree, forward and backward, with memory linear in its tokens.

A segment's keys are visible to its own tokens and to those of its descendants, which are contiguous
in the row. So each segment is one causal block over slices of the row, and each query merges the
blocks of its ancestors. No prefix is copied, and no mask covers the whole row.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.model import attention
from burnish.model.attention import AttentionMaskRule, AttentionSpec, PartialAttention
from burnish.model.device import send
from burnish.model.prefix_tree import PrefixTree

_SCORES_PER_TILE = 2**20


class Block(NamedTuple):
    """A slice of the row's queries that attends to a slice of its keys."""

    queries: slice
    keys: slice
    masked: bool
    """Whether the layer's mask rule must be evaluated. If not, the block is simply causal."""


class TreeLayout:
    """The `AttentionLayout` for a prefix tree, in plain PyTorch. Faster kernels subclass it."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.positions = send(torch.tensor(tree.positions), device)
        self._segment_blocks = [
            Block(slice(segment.start, reach), slice(segment.start, segment.stop), masked=False)
            for segment, reach in zip(tree.segments, tree.reaches(), strict=True)
        ]
        self._plans: dict[tuple[AttentionMaskRule, bool], list[Block]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        plan_key = (layer.rule, attention.has_flash(query, value, layer.scoring))
        if plan_key not in self._plans:
            self._plans[plan_key] = list(self._plan(*plan_key))
        return _Attention.apply(query, key, value, layer.sinks, layer, self, self._plans[plan_key])

    def visible(self, block: Block, rule: AttentionMaskRule) -> Tensor:
        """Return the block's boolean mask, [1, 1, queries, keys]."""
        queries, keys = self.positions[block.queries], self.positions[block.keys]
        return rule.sees(queries[:, None], keys[None, :])[None, None]

    def _plan(self, rule: AttentionMaskRule, flash: bool) -> Iterator[Block]:
        """Yield the blocks to compute: whole where causal flash attention applies, else tiles."""
        for block in self._segment_blocks:
            if flash and (rule.causal or all(self._is_causal(t, rule) for t in _tiles(block))):
                yield block
            else:
                yield from _tiles(block)

    def _is_causal(self, tile: Block, rule: AttentionMaskRule) -> bool:
        """Return whether `rule` is causal on `tile`, as a window is for short sequences."""
        causal = self.positions[tile.keys] <= self.positions[tile.queries, None]
        return torch.equal(self.visible(tile, rule)[0, 0], causal)


def _tiles(block: Block) -> Iterator[Block]:
    """Split `block` along its queries, so that each tile's score matrix has a bounded size."""
    queries, keys = block.queries, block.keys
    height = max(1, _SCORES_PER_TILE // (keys.stop - keys.start))
    for start in range(queries.start, queries.stop, height):
        stop = min(start + height, queries.stop)
        yield Block(slice(start, stop), slice(keys.start, min(stop, keys.stop)), masked=True)


def sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """Return the gradient of the attention sinks, [heads].

    `delta` is the dot product of each output with its gradient. It and `lse` are [heads, tokens].
    """
    return -((sinks[:, None] - lse).exp() * delta).sum(1)


def _slice_tokens(tokens: slice, *tensors: Tensor) -> list[Tensor]:
    return [tensor[:, :, tokens] for tensor in tensors]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        layer: AttentionSpec,
        layout: TreeLayout,
        blocks: list[Block],
    ) -> Tensor:
        total = attention.empty_part(query, value, sinks)
        for block in blocks:
            q, k, v = *_slice_tokens(block.queries, query), *_slice_tokens(block.keys, key, value)
            if block.masked:
                mask = attention.make_mask(layout.visible(block, layer.rule), query)
                part = attention.attend(q, k, v, layer.scoring, mask)
            else:
                part = attention.attend_causal(q, k, v, layer.scoring)
            attention.merge_into(PartialAttention(*_slice_tokens(block.queries, *total)), part)
        out = total.out.to(value.dtype)
        ctx.save_for_backward(query, key, value, sinks, out, total.lse)
        ctx.plan = layer, layout, blocks
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, lse = ctx.saved_tensors
        layer, layout, blocks = ctx.plan
        grad_sums = [torch.zeros_like(x, dtype=torch.float32) for x in (query, key, value)]
        for block in blocks:
            g, q, k, v = (
                *_slice_tokens(block.queries, grad, query),
                *_slice_tokens(block.keys, key, value),
            )
            total = PartialAttention(*_slice_tokens(block.queries, out, lse))
            if block.masked:
                mask = attention.make_mask(layout.visible(block, layer.rule), query)
                grads = attention.attend_backward(g, q, k, v, total, layer.scoring, mask)
            else:
                grads = attention.attend_causal_backward(g, q, k, v, total, layer.scoring)
            grad_sums[0][:, :, block.queries].add_(grads[0])
            grad_sums[1][:, :, block.keys].add_(grads[1])
            grad_sums[2][:, :, block.keys].add_(grads[2])
        grad_sinks = None
        if sinks is not None:
            grad_sinks = sink_gradient(sinks, lse[0], (grad.float() * out).sum(-1)[0])
        return *grad_sums, grad_sinks, None, None, None
