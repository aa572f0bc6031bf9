"""The Python side of the C kernels that suit any model: matmul, attention and sampling."""

import torch
from torch import Tensor, nn

from burnish.kernels.cpu.library import (
    CAttention,
    CBatch,
    CLinear,
    CTree,
    address,
    library,
    panel_width,
)
from burnish.kernels.flash import FlashLayout, empty_result
from burnish.model.attention import AttentionInputs, AttentionSpec, PartialAttention, TreeLayout
from burnish.model.kv_cache import PAGE, BatchMetadata, KVCache, LayerCache
from burnish.model.paged_attention import PagedLayout


class PanelMatmul:
    """A linear layer's matmul in C (product.h), on a weight repacked into blocks of columns."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.width, self._depth = weight.shape
        panel = panel_width()
        if self.width % panel:
            weight = nn.functional.pad(weight, (0, 0, 0, -self.width % panel))
        self._tensors = (weight.unflatten(0, (-1, panel)).mT.contiguous(), bias)
        self.struct = CLinear(*map(address, self._tensors), self._depth, self.width)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        x = x.contiguous()
        *batch_shape, depth = x.shape
        if depth != self._depth:
            raise ValueError(f"a product takes {self._depth} features, not {depth}")
        y = x.new_empty((*batch_shape, self.width)) if out is None else out
        rows, threads = x.numel() // depth, torch.get_num_threads()
        library().product(self.struct, address(y), address(x), rows, threads)
        return y


class CpuPagedLayout(PagedLayout):
    """Paged attention in C (paged.h).

    It stores each page's keys transposed, so no other `PagedLayout` can read its cache.
    """

    needs_query_blocks = False

    def __init__(self, cache: KVCache, metadata: BatchMetadata) -> None:
        super().__init__(cache, metadata)
        tables = (self.positions, metadata.sequences, metadata.page_tables, metadata.copies)
        sizes = (len(self.positions), metadata.page_tables.shape[1], metadata.copies.shape[1])
        addresses = (x.data_ptr() for x in tables)
        self.batch = CBatch(*addresses, *sizes, torch.get_num_threads())

    def attention_struct(
        self, heads: int, layer_cache: LayerCache, layer: AttentionSpec
    ) -> CAttention:
        """Return one attention layer's arguments for the C kernels."""
        return CAttention(
            *map(address, (*layer_cache, layer.sinks)),
            self.earliest(layer.rule).data_ptr(),
            heads,
            *layer_cache.keys.shape,
            layer_cache.values.shape[2],
            layer.scale,
            layer.softcap or 0.0,
        )

    def write(self, layer_cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        by_row = [x.transpose(0, 1).contiguous() for x in (keys, values)]
        shape = (*layer_cache.keys.shape, layer_cache.values.shape[2])
        attention = CAttention(*map(address, layer_cache), None, None, 0, *shape)
        library().write_cache(self.batch, attention, *map(address, by_row))

    def load(self, layer_cache: LayerCache, slots: Tensor) -> LayerCache:
        keys, values = layer_cache
        by_page = keys.view(len(keys), -1, keys.shape[2], PAGE).mT
        return LayerCache(by_page[:, slots // PAGE, slots % PAGE], values.index_select(1, slots))

    def read(self, query: Tensor, layer_cache: LayerCache, layer: AttentionSpec) -> Tensor:
        query = query.contiguous()
        attention = self.attention_struct(query.shape[2], layer_cache, layer)
        out = query.new_empty((*query.shape[:3], attention.value_dim))
        library().attend(self.batch, attention, address(out), address(query))
        return out


class CpuTreeLayout(FlashLayout):
    """Prefix tree attention in C (tree.h), forward and backward."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        """Attend in C, or in plain PyTorch if the layer has a softcap, which the kernel lacks."""
        layout_class = FlashLayout if layer.softcap is None else TreeLayout
        return layout_class.attend(self, query, key, value, layer)

    def forward(self, inputs: AttentionInputs, layer: AttentionSpec) -> PartialAttention:
        total = empty_result(inputs)
        library().tree_forward(self._tree_struct(inputs, layer, total))
        return total

    def backward(
        self, inputs: AttentionInputs, layer: AttentionSpec, total: PartialAttention, grad: Tensor
    ) -> tuple[Tensor, ...]:
        tree, panel = self._tree_struct(inputs, layer, total), panel_width()
        dims = (tree.dim, tree.value_dim)
        # The queries are split so that each thread gets two units of work, which balances the load.
        splits = -(-2 * tree.threads // tree.kv_heads)
        grad_query, delta = torch.empty_like(inputs.query), torch.empty_like(total.lse)
        shapes = [(splits, tree.kv_heads, -(-dim // panel), tree.tokens, panel) for dim in dims]
        partial_grads = [grad.new_zeros(shape) for shape in shapes]
        tensors = (grad.contiguous(), delta, grad_query, *partial_grads)
        library().tree_backward(tree, splits, *map(address, tensors))
        grad_key, grad_value = (x.sum(0).permute(2, 0, 1, 3).flatten(2) for x in partial_grads)
        return grad_query, grad_key[..., : tree.dim], grad_value[..., : tree.value_dim], delta

    def _tree_struct(
        self, inputs: AttentionInputs, layer: AttentionSpec, total: PartialAttention
    ) -> CTree:
        (tokens, heads, dim), (_, kv_heads, value_dim) = inputs.query.shape, inputs.value.shape
        return CTree(
            *map(address, (*inputs, layer.sinks, *total)),
            *(x.data_ptr() for x in self.visibility(layer.rule)),
            *(tokens, heads, kv_heads, dim, value_dim, torch.get_num_threads()),
            layer.scale,
        )


def sample_rows(logits: Tensor, noise: Tensor | None, bucket_size: int) -> tuple[Tensor, Tensor]:
    """Sample a token from each row of `logits` in C. Returns the tokens and their log-probs.

    It takes the same arguments as `sample_rows` in `inference/sampling.py`.
    """
    rows, vocabulary = logits.shape
    if vocabulary > bucket_size**2 or (noise is not None and noise.shape != (rows, 2, bucket_size)):
        raise ValueError(f"the noise or the bucket size is wrong for logits of {[*logits.shape]}")
    tokens, logprobs = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows)
    tensors, sizes = (logprobs, logits.contiguous(), noise), (rows, vocabulary, bucket_size)
    library().sample(tokens.data_ptr(), *map(address, tensors), *sizes, torch.get_num_threads())
    return tokens, logprobs
