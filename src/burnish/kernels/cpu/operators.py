"""The product and the attention of decoding in C, for any model on the shared tier."""

import torch
from torch import Tensor, nn

from burnish.kernels.cpu.library import CAttention, CBatch, CLinear, address, library, panel_width
from burnish.model.attention import AttentionSpec
from burnish.model.kv_cache import DecodeMetadata, KVCache, LayerCache
from burnish.model.paged_attention import DecodeLayout


class Panels:
    """A `Product`, from a copy of the weight as it is now."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.width, self._depth = weight.shape
        panel = panel_width()
        if self.width % panel:
            weight = nn.functional.pad(weight, (0, 0, 0, -self.width % panel))
        self._kept = (weight.unflatten(0, (-1, panel)).mT.contiguous(), bias)
        self.struct = CLinear(*map(address, self._kept), self._depth, self.width)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        x = x.contiguous()
        *lead, depth = x.shape
        if depth != self._depth:
            raise ValueError(f"a product takes {self._depth} features, not {depth}")
        y = x.new_empty((*lead, self.width)) if out is None else out
        rows, threads = x.numel() // depth, torch.get_num_threads()
        library().product(self.struct, address(y), address(x), rows, threads)
        return y


class CpuDecodeLayout(DecodeLayout):
    def __init__(self, cache: KVCache, seats: DecodeMetadata) -> None:
        super().__init__(cache, seats)
        prompt_tables = (seats.slots, seats.prompt_lengths, seats.prompt_pages)
        self.batch = CBatch(
            *(x.data_ptr() for x in (*prompt_tables, seats.lengths, seats.row_pages, self.newest)),
            seats.prompt_pages.shape[1],
            seats.row_pages.shape[1],
            len(seats.lengths),
            torch.get_num_threads(),
        )

    def describe(self, heads: int, stores: LayerCache, layer: AttentionSpec) -> CAttention:
        return CAttention(
            *map(address, (*stores, layer.sinks)),
            self.earliest(layer.rule).data_ptr(),
            heads,
            *stores.keys.shape,
            stores.values.shape[2],
            layer.scoring.scale,
            layer.scoring.softcap or 0.0,
        )

    def read(self, query: Tensor, stores: LayerCache, layer: AttentionSpec) -> Tensor:
        query = query.contiguous()
        attention = self.describe(query.shape[2], stores, layer)
        out = query.new_empty((*query.shape[:3], attention.value_dim))
        library().attend(self.batch, attention, address(out), address(query))
        return out
