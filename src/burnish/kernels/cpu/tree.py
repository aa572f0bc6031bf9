"""Attention over a packed tree in C, forward and backward."""

import torch
from torch import Tensor

from burnish.kernels.cpu.library import CTree, address, library, panel_width
from burnish.kernels.flash import AttentionInputs, FlashLayout
from burnish.model.attention import AttentionSpec
from burnish.model.tree_attention import TreeLayout


class CpuTreeLayout(FlashLayout):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        """The kernel has no cap on scores, so a layer with one takes the plain path."""
        kind = FlashLayout if layer.scoring.softcap is None else TreeLayout
        return kind.attend(self, query, key, value, layer)

    def forward(
        self, inputs: AttentionInputs, layer: AttentionSpec, out: Tensor, lse: Tensor
    ) -> None:
        library().tree_forward(self._describe(inputs, layer, out, lse))

    def backward(
        self,
        inputs: AttentionInputs,
        layer: AttentionSpec,
        out: Tensor,
        lse: Tensor,
        grad: Tensor,
        pull: Tensor,
    ) -> AttentionInputs:
        tree, panel = self._describe(inputs, layer, out, lse), panel_width()
        dims = (tree.dim, tree.value_dim)
        hands = -(-2 * tree.threads // tree.kv_heads)  # two units of work a thread, to even out
        of_query = torch.empty_like(inputs.query)
        by_hand = [
            out.new_zeros(hands, tree.kv_heads, -(-dim // panel), tree.tokens, panel)
            for dim in dims
        ]
        library().tree_backward(tree, hands, *map(address, (grad, pull, of_query, *by_hand)))
        whole = (x.sum(0).permute(2, 0, 1, 3).flatten(2) for x in by_hand)
        return AttentionInputs(
            of_query, *(x[..., :dim] for x, dim in zip(whole, dims, strict=True))
        )

    def _describe(
        self, inputs: AttentionInputs, layer: AttentionSpec, out: Tensor, lse: Tensor
    ) -> CTree:
        (tokens, heads, dim), (_, kv_heads, value_dim) = inputs.query.shape, inputs.value.shape
        return CTree(
            *map(address, (*inputs, layer.sinks, out, lse)),
            *(x.data_ptr() for x in self.sight(layer.rule)),
            *(tokens, heads, kv_heads, dim, value_dim, torch.get_num_threads()),
            layer.scoring.scale,
        )
