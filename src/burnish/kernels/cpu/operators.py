"""The Python side of the C kernels that suit any model: matmul, attention and sampling."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from burnish.kernels.cpu.library import (
    CAttention,
    CBatch,
    CLinear,
    CTree,
    address,
    addresses,
    library,
    panel_width,
)
from burnish.kernels.flash import FlashLayout, empty_result
from burnish.model.attention import AttentionInputs, AttentionSpec, PartialAttention, TreeLayout
from burnish.model.device import current_compute_dtype
from burnish.model.kv_cache import PAGE, BatchMetadata, KVCache, LayerCache
from burnish.model.paged_attention import PagedLayout


class PanelMatmul:
    """A linear layer's matmul in C (product.h), on a weight repacked into blocks of columns.

    Its weight, input and output are in the compute dtype that is current when it is created.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.width, self._depth = weight.shape
        self.dtype = current_compute_dtype(weight.device)
        if self._depth * self.dtype.itemsize % 4:
            raise NotImplementedError("in bfloat16, the matmul needs an even number of features")
        # The kernel reads 32 bits of each column at a time: one float32, or a pair of bfloat16.
        words, panel = weight.to(self.dtype).contiguous().view(torch.float32), panel_width()
        if self.width % panel:
            words = nn.functional.pad(words, (0, 0, 0, -self.width % panel))
        self._tensors = (words.unflatten(0, (-1, panel)).mT.contiguous(), bias)
        self.struct = CLinear(*map(address, self._tensors), self._depth, self.width)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        x = x.to(self.dtype).contiguous()
        *batch_shape, depth = x.shape
        if depth != self._depth:
            raise ValueError(f"a product takes {self._depth} features, not {depth}")
        y = x.new_empty((*batch_shape, self.width)) if out is None else out
        rows, threads = x.numel() // depth, torch.get_num_threads()
        library(self.dtype).product(self.struct, *addresses(self.dtype, y, x), rows, threads)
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
        self.batch = CBatch(*(x.data_ptr() for x in tables), *sizes, torch.get_num_threads())

    def attention_struct(
        self, heads: int, layer_cache: LayerCache, layer: AttentionSpec
    ) -> CAttention:
        """Return one attention layer's arguments for the C kernels."""
        return CAttention(
            *addresses(layer_cache.keys.dtype, *layer_cache),
            address(layer.sinks),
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
        attention = CAttention(*addresses(keys.dtype, *layer_cache), None, None, 0, *shape)
        library(keys.dtype).write_cache(self.batch, attention, *addresses(keys.dtype, *by_row))

    def load(self, layer_cache: LayerCache, slots: Tensor) -> LayerCache:
        keys, values = layer_cache
        by_page = keys.view(len(keys), -1, keys.shape[2], PAGE).mT
        return LayerCache(by_page[:, slots // PAGE, slots % PAGE], values.index_select(1, slots))

    def read(self, query: Tensor, layer_cache: LayerCache, layer: AttentionSpec) -> Tensor:
        query = query.contiguous()
        attention = self.attention_struct(query.shape[2], layer_cache, layer)
        out = query.new_empty((*query.shape[:3], attention.value_dim))
        dtype = layer_cache.keys.dtype
        library(dtype).attend(self.batch, attention, *addresses(dtype, out, query))
        return out


class CpuTreeLayout(FlashLayout):
    """Prefix tree attention in C (tree.h), forward and backward. It computes in float32."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        """Attend in C, or in plain PyTorch if the layer has a softcap, which the kernel lacks."""
        layout_class = FlashLayout if layer.softcap is None else TreeLayout
        if layer.sinks is not None:
            layer = replace(layer, sinks=layer.sinks.float())
        return layout_class.attend(self, query, key, value, layer)

    def forward(self, inputs: AttentionInputs, layer: AttentionSpec) -> PartialAttention:
        dtype, inputs = inputs.query.dtype, AttentionInputs._make(x.float() for x in inputs)
        total = empty_result(inputs)
        library().tree_forward(self._tree_struct(inputs, layer, total))
        return total._replace(out=total.out.to(dtype))

    def backward(
        self, inputs: AttentionInputs, layer: AttentionSpec, total: PartialAttention, grad: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = AttentionInputs._make(x.float() for x in inputs)
        total, grad = total._replace(out=total.out.float()), grad.float()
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
