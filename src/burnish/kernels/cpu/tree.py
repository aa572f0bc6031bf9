"""Flash attention over a prefix tree on a CPU: the Python side of tree.h."""

import torch
from torch import Tensor

from burnish.kernels.cpu.library import CTree, address, library, panel_width
from burnish.kernels.flash import AttentionInputs, FlashLayout
from burnish.model.attention import AttentionSpec
from burnish.model.tree_attention import TreeLayout


class CpuTreeLayout(FlashLayout):
    """Prefix tree attention in C, forward and backward."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        """Attend in C, or in plain PyTorch if the layer has a softcap, which the kernel lacks."""
        layout_class = FlashLayout if layer.scoring.softcap is None else TreeLayout
        return layout_class.attend(self, query, key, value, layer)

    def forward(
        self, inputs: AttentionInputs, layer: AttentionSpec, out: Tensor, lse: Tensor
    ) -> None:
        library().tree_forward(self._tree_struct(inputs, layer, out, lse))

    def backward(
        self,
        inputs: AttentionInputs,
        layer: AttentionSpec,
        out: Tensor,
        lse: Tensor,
        grad: Tensor,
        delta: Tensor,
    ) -> AttentionInputs:
        tree, panel = self._tree_struct(inputs, layer, out, lse), panel_width()
        dims = (tree.dim, tree.value_dim)
        # The queries are split so that each thread gets two units of work, which balances the load.
        splits = -(-2 * tree.threads // tree.kv_heads)
        grad_query = torch.empty_like(inputs.query)
        partial_grads = [
            out.new_zeros(splits, tree.kv_heads, -(-dim // panel), tree.tokens, panel)
            for dim in dims
        ]
        library().tree_backward(
            tree, splits, *map(address, (grad, delta, grad_query, *partial_grads))
        )
        summed = (x.sum(0).permute(2, 0, 1, 3).flatten(2) for x in partial_grads)
        return AttentionInputs(
            grad_query, *(x[..., :dim] for x, dim in zip(summed, dims, strict=True))
        )

    def _tree_struct(
        self, inputs: AttentionInputs, layer: AttentionSpec, out: Tensor, lse: Tensor
    ) -> CTree:
        (tokens, heads, dim), (_, kv_heads, value_dim) = inputs.query.shape, inputs.value.shape
        return CTree(
            *map(address, (*inputs, layer.sinks, out, lse)),
            *(x.data_ptr() for x in self.visibility(layer.rule)),
            *(tokens, heads, kv_heads, dim, value_dim, torch.get_num_threads()),
            layer.scoring.scale,
        )
