"""Attention of one new token a row to the paged cache.

One kernel, launched twice. First each row reads its own pages. Then all the rows of a slot read
its prompt together, as one tile of queries, so the prompt comes from memory once.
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
    def read(self, query: Tensor, stores: LayerCache, layer: AttentionSpec) -> Tensor:
        seats, query = self.seats, query.contiguous()
        (_, rows, heads, _), (kv_heads, places, value_dim) = query.shape, stores.values.shape
        out = query.new_empty(1, rows, heads, value_dim, dtype=torch.float32)
        lse = out.new_empty(rows, heads)
        common = (query, *stores, out, lse, self.positions, self.earliest(layer.rule))
        constants = shape_constants(query, kv_heads, value_dim, layer.scoring)
        own = (seats.row_pages, seats.lengths, None, layer.sinks)
        shared = (seats.prompt_pages, seats.prompt_lengths, seats.members, None)
        # Heights that no batch changes, so that the check at start-up has seen what will run.
        launches = ((own, 1, 16), (shared, seats.members.shape[1], constants["BLOCK"]))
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
    """A group is a slot, whose `members` go on from `result`; or with no `members`, a row."""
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
