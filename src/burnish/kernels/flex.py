"""Prefix tree attention by PyTorch's FlexAttention, for a GPU on which our own kernel fails."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from burnish.kernels.flash import RangedLayout, VisibilityRanges, find_block_pairs, to_block_indices
from burnish.model.attention import AttentionMaskRule, AttentionSpec
from burnish.model.prefix_tree import PrefixTree

_BLOCK = 128
"""The side of a block of the mask. Each of FlexAttention's default tile sizes divides it."""


class FlexTreeLayout(RangedLayout):
    """Tree attention by `flex_attention`. On a GPU, it needs heads of at least 16 dimensions."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self._block_masks: dict[AttentionMaskRule, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        if layer.rule not in self._block_masks:
            self._block_masks[layer.rule] = make_block_mask(self.visibility(layer.rule))
        with (
            torch.autocast(query.device.type, enabled=False),
            # The kernel takes the scale and the softcap as constants.
            torch._dynamo.config.patch(recompile_limit=64, specialize_float=True),
        ):
            out, aux = _compiled_flex_attention()(
                *(x.contiguous() for x in (query, key, value)),
                score_mod=None if layer.softcap is None else _softcap(layer.softcap),
                block_mask=self._block_masks[layer.rule],
                scale=layer.scale,
                enable_gqa=True,
                # Without this, a short input would use a kernel that the start-up check has not
                # tested.
                kernel_options={"BACKEND": "TRITON"},
                return_aux=AuxRequest(lse=layer.sinks is not None),
            )
        if layer.sinks is None:
            return out
        return (out * torch.sigmoid(aux.lse - layer.sinks[:, None])[..., None]).to(out.dtype)


def make_block_mask(visibility: VisibilityRanges) -> BlockMask:
    """Build a tree's `BlockMask` from its ranges, without evaluating the mask for all pairs."""
    tokens = len(visibility.reach)
    # No query attends to the padding. A spare block keeps the tables from having a size of 1, for
    # which the kernel would be compiled again.
    padding = (0, -tokens % _BLOCK + _BLOCK)
    padded = VisibilityRanges._make(torch.nn.functional.pad(x, padding) for x in visibility)
    positions, reach, earliest = padded

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < reach[key]) & (earliest[query] <= positions[key])

    any_visible, all_visible = find_block_pairs(padded, _BLOCK)
    partly_visible = any_visible & ~all_visible
    tables = (
        x[None, None] for pairs in (partly_visible, all_visible) for x in to_block_indices(pairs)
    )
    counts, indices, full_counts, full_indices = (x.clone() for x in tables)
    return BlockMask.from_kv_blocks(
        counts, indices, full_counts, full_indices, _BLOCK, mask_mod, (tokens, tokens)
    )


@cache
def _compiled_flex_attention() -> Callable[..., Any]:
    """Return `flex_attention`, compiled once for all lengths.

    Without compilation, it would materialize the whole matrix of attention scores.
    """
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


@cache
def _softcap(cap: float) -> Callable[..., Tensor]:
    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    return score_mod
