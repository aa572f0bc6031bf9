"""Our attention: its interface, and its implementation over a prefix tree in plain PyTorch.

`hf_attention` routes each attention layer of a model to an `AttentionLayout`. A layout splits the
keys into blocks and attends to each. A block's result is a `PartialAttention`, an output with the
log-sum-exp of its scores, and such results merge exactly, as in FlashAttention.

Shapes: queries are [batch, heads, q, dim], and keys and values [batch, kv heads, k, dim]. A mask is
[batch, 1, q, k] and is added to the scores.
"""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from burnish.model.device import copy_to_device
from burnish.model.prefix_tree import PrefixTree

# The score of a masked key. It is finite so that a block in which a query sees no key gets a weight
# of 0 rather than NaN.
_MASKED_SCORE = -1e30
_SCORES_PER_TILE = 2**20
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@dataclass(frozen=True)
class AttentionMaskRule:
    """A layer's mask within one sequence, as a function: causal, sliding window or chunked."""

    sees: Callable[[Tensor, Tensor], Tensor]
    """Maps query positions and key positions, which broadcast together, to a boolean mask."""
    causal: bool
    """True if the rule is known to be exactly `key <= query`, so that it need not be evaluated."""

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Return the rule itself for a slice that keeps the whole mask, and reject other slices.

        Gemma 4's KV-sharing layers slice their mask in this way.
        """
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("it takes a part of its attention mask")
        return self

    def earliest(self, positions: Tensor, length: int) -> Tensor:
        """Return the start of the attention window of each of `positions`, for the fast kernels.

        It uses bisection, and so assumes that each position sees one contiguous window that ends at
        itself. All positions must be less than `length`.
        """
        if self.causal:
            return torch.zeros_like(positions)
        first = positions
        for power in reversed(range(length.bit_length())):
            further = (first - 2**power).clamp_min(0)
            first = torch.where(self.sees(positions, further), further, first)
        return first


@dataclass(frozen=True)
class AttentionSpec:
    """One attention layer's settings.

    A score is softcap * tanh(scale * q.k / softcap), or scale * q.k if there is no softcap.
    """

    rule: AttentionMaskRule
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]. An attention sink is an extra score that takes softmax weight and has no value."""


class AttentionLayout(Protocol):
    """Computes attention for one forward pass, knowing which sequence each token belongs to."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        """Return the attention output for inputs [1, heads, tokens, dim] that have RoPE applied.

        Keys and values may have fewer heads than queries.
        """


class AttentionInputs(NamedTuple):
    """The queries, keys and values of one attention layer."""

    query: Tensor
    key: Tensor
    value: Tensor


class PartialAttention(NamedTuple):
    """The attention output over a subset of the keys, and the log-sum-exp of their scores."""

    out: Tensor
    """[batch, heads, q, value dim]"""
    lse: Tensor
    """[batch, heads, q], float32"""


def empty_part(query: Tensor, value: Tensor, sinks: Tensor | None) -> PartialAttention:
    """Return an accumulator for `merge_into` that covers no keys yet, only any attention sinks."""
    rows = query.shape[:-1]
    lse = query.new_full(rows, -torch.inf, dtype=torch.float32)
    if sinks is not None:
        lse[:] = sinks[:, None]
    return PartialAttention(lse.new_zeros(*rows, value.shape[-1]), lse)


def merge_into(total: PartialAttention, part: PartialAttention) -> None:
    """Merge `part` into `total` in place, so that `total` covers the keys of both."""
    weight = torch.sigmoid(part.lse - total.lse)
    total.out.lerp_(part.out.float(), weight.unsqueeze(-1))
    torch.logaddexp(total.lse, part.lse, out=total.lse)


def make_mask(visible: Tensor, like: Tensor) -> Tensor:
    """Convert a boolean mask to an additive one with the dtype of `like`, or a wider one."""
    mask = torch.where(visible, 0.0, _MASKED_SCORE)
    # `_MASKED_SCORE` is beyond the range of float16, so in that case the mask stays in float32.
    return mask if like.dtype == torch.float16 else mask.to(like.dtype)


def tile_height(keys: int) -> int:
    """Return how many queries may attend to `keys` keys at once, which bounds the score matrix."""
    return max(1, _SCORES_PER_TILE // keys)


def attend(
    query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec, mask: Tensor | None
) -> PartialAttention:
    """Attend to one block of keys under an additive `mask`.

    If `mask` is None, attention is causal: query i sees keys 0 to i. Pass None only if `_has_flash`
    is true for these inputs.
    """
    if mask is None or _has_flash(query, value, layer):
        options = {"is_causal": mask is None, "attn_mask": mask, "scale": layer.scale}
        return PartialAttention(*_flash(query, key, value, **options))
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, key, layer) + mask.unsqueeze(2)
        out = scores.softmax(-1) @ value.float().unsqueeze(2)
    return PartialAttention(out.flatten(1, 2), scores.logsumexp(-1).flatten(1, 2))


def _attend_backward(
    grad: Tensor,
    inputs: Sequence[Tensor],
    total: Sequence[Tensor],
    layer: AttentionSpec,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of query, key and value (`inputs`) from one block of attention.

    `total` is the output and the log-sum-exp after all blocks were merged.
    """
    (query, key, value), (out, lse) = inputs, total
    if mask is None:
        return _flash_backward(grad, query, key, value, out, lse, 0.0, True, scale=layer.scale)
    grad, out, lse = (_by_kv_head(x, key) for x in (grad, out, lse.unsqueeze(-1)))
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, key, layer)
        probs = (scores + mask.unsqueeze(2) - lse).exp()
        grad_probs = grad @ value.float().unsqueeze(2).mT
        grad_dots = probs * (grad_probs - (grad * out).sum(-1, keepdim=True)) * layer.scale
        if layer.softcap is not None:
            grad_dots *= 1 - (scores / layer.softcap).square()
        return (
            (grad_dots @ key.float().unsqueeze(2)).flatten(1, 2),
            (grad_dots.mT @ _by_kv_head(query, key)).sum(2),
            (probs.mT @ grad).sum(2),
        )


def _has_flash(query: Tensor, value: Tensor, layer: AttentionSpec) -> bool:
    """Return whether PyTorch's CPU flash attention, which stores no score matrix, applies."""
    return query.is_cpu and layer.softcap is None and query.shape[-1] == value.shape[-1]


def _by_kv_head(x: Tensor, key: Tensor) -> Tensor:
    """Reshape [batch, heads, ...] to float32 [batch, kv heads, heads per kv head, ...]."""
    return x.float().unflatten(1, (key.shape[1], -1))


def _scores(query: Tensor, key: Tensor, layer: AttentionSpec) -> Tensor:
    scores = _by_kv_head(query, key) @ key.float().unsqueeze(2).mT * layer.scale
    cap = layer.softcap
    return scores if cap is None else cap * torch.tanh(scores / cap)


class _Block(NamedTuple):
    """A block of the attention matrix: a slice of the queries, and a slice of the keys."""

    queries: slice
    keys: slice
    masked: bool
    """Whether the layer's mask rule must be evaluated. If not, the block is simply causal."""

    def slice_queries(self, *tensors: Tensor) -> list[Tensor]:
        return [x[:, :, self.queries] for x in tensors]

    def slice_inputs(
        self, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return query[:, :, self.queries], key[:, :, self.keys], value[:, :, self.keys]

    def tiles(self) -> Iterator["_Block"]:
        """Split the block along its queries, into masked blocks of bounded size."""
        queries, keys = self.queries, self.keys
        height = tile_height(keys.stop - keys.start)
        for start in range(queries.start, queries.stop, height):
            stop = min(start + height, queries.stop)
            yield _Block(slice(start, stop), slice(keys.start, min(stop, keys.stop)), masked=True)


class TreeLayout:
    """The `AttentionLayout` for a prefix tree, with memory linear in its tokens.

    A segment's keys are visible to its own tokens and to those of its descendants, which follow it
    in the row. So each segment is one causal block, and each query merges the blocks of its
    ancestors. No prefix is copied, and no mask covers the whole row. Faster kernels subclass this.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.positions = copy_to_device(torch.tensor(tree.positions), device)
        self._segments = tree.segments
        self._segment_blocks = [
            _Block(slice(segment.start, reach), slice(segment.start, segment.stop), masked=False)
            for segment, reach in zip(tree.segments, tree.reaches(), strict=True)
        ]
        self._plans: dict[tuple[AttentionMaskRule, bool], list[_Block]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        plan_key = (layer.rule, _has_flash(query, value, layer))
        if plan_key not in self._plans:
            self._plans[plan_key] = list(self._plan(*plan_key))
        passes = (partial(f, self._plans[plan_key]) for f in (self._forward, self._backward))
        return AttentionFunction.apply(*passes, layer, layer.sinks, query, key, value)

    def read_prefix(self, row: int, length: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return one sequence's keys and values, from its first token through the token at `row`.

        `length` is the number of those tokens.
        """
        segment = self._segments[bisect(self._segments, row, key=lambda x: x.start) - 1]
        parts = [slice(segment.start, row + 1)]
        while segment.parent is not None:
            segment = self._segments[segment.parent]
            parts.insert(0, slice(segment.start, segment.stop))
        return [torch.cat([x[:, :, part] for part in parts], 2) for x in (key, value)]

    def _plan(self, rule: AttentionMaskRule, flash: bool) -> Iterator[_Block]:
        """Yield attention blocks: one per segment if flash attention applies, or else tiles."""
        for block in self._segment_blocks:
            if flash and (rule.causal or all(self._is_causal(t, rule) for t in block.tiles())):
                yield block
            else:
                yield from block.tiles()

    def _is_causal(self, tile: _Block, rule: AttentionMaskRule) -> bool:
        """Return whether the mask is simply causal in `tile`, as when a window covers it all."""
        queries, keys = self.positions[tile.queries, None], self.positions[None, tile.keys]
        return torch.equal(rule.sees(queries, keys), keys <= queries)

    def _mask(self, block: _Block, rule: AttentionMaskRule, like: Tensor) -> Tensor | None:
        if not block.masked:
            return None
        queries, keys = self.positions[block.queries, None], self.positions[None, block.keys]
        return make_mask(rule.sees(queries, keys)[None, None], like)

    def _forward(
        self, blocks: list[_Block], inputs: AttentionInputs, layer: AttentionSpec
    ) -> tuple[Tensor, Tensor]:
        total = empty_part(inputs.query, inputs.value, layer.sinks)
        for block in blocks:
            mask = self._mask(block, layer.rule, inputs.query)
            part = attend(*block.slice_inputs(*inputs), layer, mask)
            merge_into(PartialAttention(*block.slice_queries(*total)), part)
        return total.out.to(inputs.value.dtype), total.lse

    def _backward(
        self,
        blocks: list[_Block],
        inputs: AttentionInputs,
        layer: AttentionSpec,
        total: PartialAttention,
        grad: Tensor,
    ) -> tuple[Tensor | None, ...]:
        grads = [torch.zeros_like(x, dtype=torch.float32) for x in inputs]
        for block in blocks:
            mask = self._mask(block, layer.rule, inputs.query)
            block_grad, *block_total = block.slice_queries(grad, *total)
            parts = _attend_backward(
                block_grad, block.slice_inputs(*inputs), block_total, layer, mask
            )
            for grad_sum, part in zip(block.slice_inputs(*grads), parts, strict=True):
                grad_sum.add_(part)
        return *grads, None if layer.sinks is None else (grad.float() * total.out).sum(-1)


class AttentionFunction(torch.autograd.Function):
    """Connects the forward and backward functions of an attention kernel to autograd.

    `forward(inputs, layer)` returns the output and the log-sum-exp, [..., heads, tokens].
    `backward(inputs, layer, (out, lse), grad)` returns the three inputs' gradients, and delta:
    each output's dot product with its gradient, which only a layer with sinks needs.
    """

    @staticmethod
    def forward(
        ctx: Any, forward: Any, backward: Any, layer: AttentionSpec, sinks: Any, *inputs: Tensor
    ) -> Tensor:
        out, lse = forward(AttentionInputs(*inputs), layer)
        ctx.save_for_backward(sinks, out, lse, *inputs)
        ctx.call = backward, layer
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (sinks, out, lse, *inputs), (backward, layer) = ctx.saved_tensors, ctx.call
        *grads, delta = backward(AttentionInputs(*inputs), layer, PartialAttention(out, lse), grad)
        if sinks is None:
            return None, None, None, None, *grads
        grad_sinks = -((sinks[:, None] - lse).exp() * delta).sum(-1).flatten()
        return None, None, None, grad_sinks, *grads
