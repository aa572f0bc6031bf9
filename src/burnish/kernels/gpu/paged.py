"""Paged attention for a decode step, in Triton.

One kernel is launched twice. First, each row attends to its response's pages. Then all rows that
share a prompt attend to it as one tile of queries, so the prompt is read from memory only once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.gpu.tiles import (
    HIDDEN,
    absorb,
    capped,
    dot,
    load_lines,
    shape_constants,
    store_lines,
)
from burnish.model.attention import AttentionSpec
from burnish.model.kv_cache import PAGE, LayerCache
from burnish.model.paged_attention import DecodeLayout


class TritonDecodeLayout(DecodeLayout):
    """A `DecodeLayout` that reads the KV cache with the Triton kernel."""

    def read(self, query: Tensor, layer_cache: LayerCache, layer: AttentionSpec) -> Tensor:
        metadata, query = self.metadata, query.contiguous()
        (_, rows, heads, _), (kv_heads, places, value_dim) = query.shape, layer_cache.values.shape
        out = query.new_empty(1, rows, heads, value_dim, dtype=torch.float32)
        lse = out.new_empty(rows, heads)
        common = (query, *layer_cache, out, lse, self.positions, self.earliest(layer.rule))
        constants = shape_constants(query, kv_heads, value_dim, layer.scoring)
        response = (metadata.row_pages, metadata.lengths, None, layer.sinks)
        prompt = (metadata.prompt_pages, metadata.prompt_lengths, metadata.members, None)
        # The tile heights do not depend on the batch, so the start-up check tests the same compiled
        # kernels that run later.
        launches = ((response, 1, 16), (prompt, metadata.members.shape[1], constants["BLOCK"]))
        for tables, lanes, height in launches:
            (groups, width), queries = tables[0].shape, lanes * heads // kv_heads
            _read[groups, kv_heads, triton.cdiv(queries, height)](
                *common, *tables, width, lanes, places, PAGE=PAGE, HEIGHT=height, **constants
            )
        return out.to(query.dtype)


# fmt: off
@triton.jit(do_not_specialize=["width", "lanes", "places"])
def _read(
    query, keys, values, result, lse, positions, earliest, pages, lengths, members, sinks,
    width, lanes, places,
    SCALE: tl.constexpr, CAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr, PAD: tl.constexpr, V_PAD: tl.constexpr,
    PAGE: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
):
    """Attend from one tile of queries to the pages of one group, for one KV head.

    Without `members`, a group is one row and its response. With `members` [slots, lanes], a group
    is a prompt and its rows, and the softmax continues from `result` and `lse`.
    """
    group, kv_head = tl.program_id(0), tl.program_id(1)
    numbers = tl.program_id(2) * HEIGHT + tl.arange(0, HEIGHT)
    sharers: tl.constexpr = HEADS // KV_HEADS
    lane, head = numbers // sharers, kv_head * sharers + numbers % sharers
    length = tl.load(lengths + group).to(tl.int32)
    if members is None:
        row = tl.where(lane == 0, group, -1)
        start = tl.load(positions + group).to(tl.int32) + 1 - length
    else:
        row = tl.load(members + group * lanes + lane, lane < lanes, other=-1).to(tl.int32)
        start = 0
    present, line = row >= 0, row * HEADS + head
    q = load_lines(query + line * DIM, present, DIM, PAD)
    first = tl.load(earliest + row, present, other=0).to(tl.int32) - start
    first = tl.where(present, tl.maximum(first, 0), length)

    out = tl.zeros((HEIGHT, V_PAD), tl.float32)
    weight = tl.zeros((HEIGHT,), tl.float32)
    top = weight + HIDDEN
    if members is not None:
        out = load_lines(result + line * V_DIM, present, V_DIM, V_PAD)
        top, weight = tl.load(lse + line, present, other=0.0), weight + 1
    if sinks is not None:
        top, weight = tl.load(sinks + head).to(tl.float32), weight + 1

    for at in range(tl.min(first, 0), length, BLOCK):
        offsets = at + tl.arange(0, BLOCK)
        filled = offsets < length
        page = tl.load(pages + group * width + offsets // PAGE, filled, other=0)
        place = kv_head.to(tl.int64) * places + page * PAGE + offsets % PAGE
        k = load_lines(keys + place * DIM, filled, DIM, PAD)
        v = load_lines(values + place * V_DIM, filled, V_DIM, V_PAD)
        scores = capped(dot(q, tl.trans(k)) * SCALE, CAP)
        visible = filled[None, :] & (first[:, None] <= offsets[None, :])
        out, top, weight = absorb(out, top, weight, scores, visible, v)
    weight = tl.where(present, weight, 1.0)
    store_lines(result + line * V_DIM, present, out / weight[:, None], V_DIM, V_PAD)
    tl.store(lse + line, top + tl.log(weight), present)
# fmt: on
