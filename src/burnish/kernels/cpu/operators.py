"""The C kernels for decoding that suit any model on the packed path: matmul and paged attention."""

import torch
from torch import Tensor, nn

from burnish.kernels.cpu.library import CAttention, CBatch, CLinear, address, library, panel_width
from burnish.model.attention import AttentionSpec
from burnish.model.kv_cache import DecodeMetadata, KVCache, LayerCache
from burnish.model.paged_attention import DecodeLayout


class PanelMatmul:
    """A `PackedMatmul` in C (product.h). It copies the weight into panels of output columns."""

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


class CpuDecodeLayout(DecodeLayout):
    """Paged attention for a decode step, in C (paged.h)."""

    def __init__(self, cache: KVCache, metadata: DecodeMetadata) -> None:
        super().__init__(cache, metadata)
        prompt_tables = (metadata.slots, metadata.prompt_lengths, metadata.prompt_pages)
        self.batch = CBatch(
            *(
                x.data_ptr()
                for x in (*prompt_tables, metadata.lengths, metadata.row_pages, self.newest)
            ),
            metadata.prompt_pages.shape[1],
            metadata.row_pages.shape[1],
            len(metadata.lengths),
            torch.get_num_threads(),
        )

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
            layer.scoring.scale,
            layer.scoring.softcap or 0.0,
        )

    def read(self, query: Tensor, layer_cache: LayerCache, layer: AttentionSpec) -> Tensor:
        query = query.contiguous()
        attention = self.attention_struct(query.shape[2], layer_cache, layer)
        out = query.new_empty((*query.shape[:3], attention.value_dim))
        library().attend(self.batch, attention, address(out), address(query))
        return out
