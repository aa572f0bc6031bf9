"""The base classes of the flash attention kernels, which process a whole prefix tree in one call.

In the tree's depth-first order, query q attends to key k if k <= q < reach[k], and the position of
k is inside the window of q. The kernels take contiguous [tokens, heads or kv heads, dim] tensors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from burnish.model.attention import (
    AttentionFunction,
    AttentionInputs,
    AttentionMaskRule,
    AttentionSpec,
    PartialAttention,
    TreeLayout,
)
from burnish.model.device import copy_to_device
from burnish.model.prefix_tree import PrefixTree


class VisibilityRanges(NamedTuple):
    """A prefix tree's attention mask in compact form. Each field is [tokens], int32."""

    positions: Tensor
    reach: Tensor
    """The end of the range of queries that can attend to each key."""
    earliest: Tensor
    """The first position that each query attends to."""


class RangedLayout(TreeLayout):
    """A `TreeLayout` that describes its mask as `VisibilityRanges`."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self._reach = copy_to_device(torch.tensor(tree.token_reaches(), dtype=torch.int32), device)
        self._visibility: dict[AttentionMaskRule, VisibilityRanges] = {}

    def visibility(self, rule: AttentionMaskRule) -> VisibilityRanges:
        """Return the prefix tree's attention mask under `rule`, as ranges of token indices."""
        if rule not in self._visibility:
            earliest = rule.earliest(self.positions, len(self.positions)).int()
            self._visibility[rule] = VisibilityRanges(self.positions.int(), self._reach, earliest)
        return self._visibility[rule]


class FlashLayout(RangedLayout):
    """Tree attention by a flash attention kernel. Subclasses define `forward` and `backward`."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        by_token = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
        out = AttentionFunction.apply(self.forward, self.backward, layer, layer.sinks, *by_token)
        return out.transpose(0, 1)[None]

    def forward(self, inputs: AttentionInputs, layer: AttentionSpec) -> PartialAttention:
        """Run the attention kernel. Returns output and log-sum-exp, shaped as `empty_result`."""
        raise NotImplementedError

    def backward(
        self, inputs: AttentionInputs, layer: AttentionSpec, total: PartialAttention, grad: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the gradients of query, key and value, and sum(grad * out), [heads, tokens]."""
        raise NotImplementedError


def find_block_pairs(visibility: VisibilityRanges, block: int) -> tuple[Tensor, Tensor]:
    """Return two boolean matrices [query blocks, key blocks], for blocks of `block` tokens.

    The first is true where some query may attend to some key. The second is true where every query
    attends to every key.
    """
    tokens, device = len(visibility.reach), visibility.reach.device
    firsts = torch.arange(0, tokens, block, device=device)
    inside = (firsts[:, None] + torch.arange(block, device=device)).clamp_max(tokens - 1)
    positions, reach, earliest = (x[inside].aminmax(dim=1) for x in visibility)
    rows = firsts[:, None]
    any_in_reach = (firsts <= rows) & (rows < reach.max)
    any_visible = any_in_reach & (earliest.min[:, None] <= positions.max)
    all_in_reach = (firsts < rows) & (rows + block <= reach.min)
    all_visible = all_in_reach & (earliest.max[:, None] <= positions.min)
    return any_visible, all_visible


def to_block_indices(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's count of true entries, and its column indices with the true ones first.

    Both tensors are int32.
    """
    order = chosen.int().contiguous().argsort(dim=1, descending=True, stable=True)
    return chosen.sum(1, dtype=torch.int32), order.int()


def empty_result(inputs: AttentionInputs) -> PartialAttention:
    """Allocate a kernel's output [tokens, heads, value dim] and log-sum-exp [heads, tokens]."""
    tokens, heads, _ = inputs.query.shape
    out = inputs.query.new_empty(tokens, heads, inputs.value.shape[-1])
    return PartialAttention(out, out.new_empty(heads, tokens, dtype=torch.float32))
