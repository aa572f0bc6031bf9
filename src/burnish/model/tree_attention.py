"""Attention over a packed tree, forward and backward, in memory linear in its tokens.

The tokens that see a segment are its own and those of its descendants, and they lie in one run.
So each segment is one causal block, over slices of the row, and each query merges the blocks of
its ancestors. No prefix is copied, and no mask spans the row.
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
    queries: slice
    keys: slice
    masked: bool
    """Whether the layer's rule is evaluated. If not, the block is plainly causal."""


class TreeLayout:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.positions = send(torch.tensor(tree.positions), device)
        self._whole = [
            Block(slice(segment.start, reach), slice(segment.start, segment.stop), masked=False)
            for segment, reach in zip(tree.segments, tree.reaches(), strict=True)
        ]
        self._plans: dict[tuple[AttentionMaskRule, bool], list[Block]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        kind = (layer.rule, attention.has_flash(query, value, layer.scoring))
        if kind not in self._plans:
            self._plans[kind] = list(self._plan(*kind))
        return _Attention.apply(query, key, value, layer.sinks, layer, self, self._plans[kind])

    def visible(self, block: Block, rule: AttentionMaskRule) -> Tensor:
        queries, keys = self.positions[block.queries], self.positions[block.keys]
        return rule.sees(queries[:, None], keys[None, :])[None, None]

    def _plan(self, rule: AttentionMaskRule, flash: bool) -> Iterator[Block]:
        for block in self._whole:
            if flash and (rule.causal or all(self._is_causal(t, rule) for t in _tiles(block))):
                yield block
            else:
                yield from _tiles(block)

    def _is_causal(self, tile: Block, rule: AttentionMaskRule) -> bool:
        """A window hides nothing until a sequence outgrows it."""
        causal = self.positions[tile.keys] <= self.positions[tile.queries, None]
        return torch.equal(self.visible(tile, rule)[0, 0], causal)


def _tiles(block: Block) -> Iterator[Block]:
    """`block` in slices of its queries, each with few enough scores to hold at once."""
    queries, keys = block.queries, block.keys
    height = max(1, _SCORES_PER_TILE // (keys.stop - keys.start))
    for start in range(queries.start, queries.stop, height):
        stop = min(start + height, queries.stop)
        yield Block(slice(start, stop), slice(keys.start, min(stop, keys.stop)), masked=True)


def sink_gradient(sinks: Tensor, lse: Tensor, pull: Tensor) -> Tensor:
    """`pull` is the dot product of each result with its gradient. Like `lse`, [heads, tokens]."""
    return -((sinks[:, None] - lse).exp() * pull).sum(1)


def _cut(places: slice, *tensors: Tensor) -> list[Tensor]:
    return [tensor[:, :, places] for tensor in tensors]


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
            q, k, v = *_cut(block.queries, query), *_cut(block.keys, key, value)
            if block.masked:
                mask = attention.make_mask(layout.visible(block, layer.rule), query)
                part = attention.attend(q, k, v, layer.scoring, mask)
            else:
                part = attention.attend_causal(q, k, v, layer.scoring)
            attention.merge_into(PartialAttention(*_cut(block.queries, *total)), part)
        out = total.out.to(value.dtype)
        ctx.save_for_backward(query, key, value, sinks, out, total.lse)
        ctx.plan = layer, layout, blocks
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, lse = ctx.saved_tensors
        layer, layout, blocks = ctx.plan
        sums = [torch.zeros_like(x, dtype=torch.float32) for x in (query, key, value)]
        for block in blocks:
            g, q, k, v = *_cut(block.queries, grad, query), *_cut(block.keys, key, value)
            total = PartialAttention(*_cut(block.queries, out, lse))
            if block.masked:
                mask = attention.make_mask(layout.visible(block, layer.rule), query)
                shares = attention.attend_backward(g, q, k, v, total, layer.scoring, mask)
            else:
                shares = attention.attend_causal_backward(g, q, k, v, total, layer.scoring)
            sums[0][:, :, block.queries].add_(shares[0])
            sums[1][:, :, block.keys].add_(shares[1])
            sums[2][:, :, block.keys].add_(shares[2])
        grad_sinks = None
        if sinks is not None:
            grad_sinks = sink_gradient(sinks, lse[0], (grad.float() * out).sum(-1)[0])
        return *sums, grad_sinks, None, None, None
