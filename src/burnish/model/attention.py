"""Attention of some queries to some of their keys, in parts that merge exactly.

A part is an output with the log-sum-exp of its scores. Shapes: queries [batch, heads, q, dim],
keys and values [batch, kv heads, k, dim]; a mask is added to the scores, as [batch, 1, q, k].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Not -inf: a query that sees none of a part's keys must give that part no weight, and no NaN.
_HIDDEN = -1e30


@dataclass(frozen=True)
class ScoreTransform:
    """score = softcap * tanh(scale * q.k / softcap), or scale * q.k with no cap."""

    scale: float
    softcap: float | None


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


class PartialAttention(NamedTuple):
    out: Tensor
    """[batch, heads, q, value dim]"""
    lse: Tensor
    """[batch, heads, q], float32"""


def empty_part(query: Tensor, value: Tensor, sinks: Tensor | None) -> PartialAttention:
    """Attention to no key yet. A head's sink is a score that takes weight and has no value."""
    rows = query.shape[:-1]
    lse = query.new_full(rows, -torch.inf, dtype=torch.float32)
    if sinks is not None:
        lse[:] = sinks[:, None]
    return PartialAttention(lse.new_zeros(*rows, value.shape[-1]), lse)


def merge_into(total: PartialAttention, part: PartialAttention) -> None:
    """Make `total` the attention to its own keys and to those of `part`."""
    share = torch.sigmoid(part.lse - total.lse)
    total.out.lerp_(part.out.float(), share.unsqueeze(-1))
    torch.logaddexp(total.lse, part.lse, out=total.lse)


def has_flash(query: Tensor, value: Tensor, scoring: ScoreTransform) -> bool:
    """Whether there is a kernel for these that never holds the matrix of scores."""
    return query.is_cpu and scoring.softcap is None and query.shape[-1] == value.shape[-1]


def make_mask(visible: Tensor, like: Tensor) -> Tensor:
    return torch.where(visible, 0.0, _HIDDEN).to(like.dtype)


def attend(
    query: Tensor, key: Tensor, value: Tensor, scoring: ScoreTransform, mask: Tensor
) -> PartialAttention:
    if has_flash(query, value, scoring):
        return PartialAttention(*_flash(query, key, value, attn_mask=mask, scale=scoring.scale))
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, key, scoring) + mask.unsqueeze(2)
        out = scores.softmax(-1) @ value.float().unsqueeze(2)
    return PartialAttention(out.flatten(1, 2), scores.logsumexp(-1).flatten(1, 2))


def attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    total: PartialAttention,
    scoring: ScoreTransform,
    mask: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """One part's share of the gradients of query, key and value. `total` is the merged result."""
    grad, out, lse = (_by_kv_head(x, key) for x in (grad, total.out, total.lse.unsqueeze(-1)))
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, key, scoring)
        probs = (scores + mask.unsqueeze(2) - lse).exp()
        grad_probs = grad @ value.float().unsqueeze(2).mT
        grad_dots = probs * (grad_probs - (grad * out).sum(-1, keepdim=True)) * scoring.scale
        if scoring.softcap is not None:
            grad_dots *= 1 - (scores / scoring.softcap).square()
        return (
            (grad_dots @ key.float().unsqueeze(2)).flatten(1, 2),
            (grad_dots.mT @ _by_kv_head(query, key)).sum(2),
            (probs.mT @ grad).sum(2),
        )


def attend_causal(
    query: Tensor, key: Tensor, value: Tensor, scoring: ScoreTransform
) -> PartialAttention:
    """Query i sees keys 0 to i, so queries past the last key see all. Needs `has_flash`."""
    return PartialAttention(*_flash(query, key, value, is_causal=True, scale=scoring.scale))


def attend_causal_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    total: PartialAttention,
    scoring: ScoreTransform,
) -> tuple[Tensor, Tensor, Tensor]:
    """`attend_backward`, for a part that came from `attend_causal`."""
    return _flash_backward(grad, query, key, value, *total, 0.0, True, scale=scoring.scale)


_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _by_kv_head(x: Tensor, key: Tensor) -> Tensor:
    """[batch, heads, ...] as float32 [batch, kv heads, heads that share one, ...]"""
    return x.float().unflatten(1, (key.shape[1], -1))


def _scores(query: Tensor, key: Tensor, scoring: ScoreTransform) -> Tensor:
    scores = _by_kv_head(query, key) @ key.float().unsqueeze(2).mT * scoring.scale
    cap = scoring.softcap
    return scores if cap is None else cap * torch.tanh(scores / cap)
