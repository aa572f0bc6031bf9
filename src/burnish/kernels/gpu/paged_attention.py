"""Paged attention in Triton, for prefill and decoding.

The kernels find a layer's cache through `KVCache.locations`, and not through their arguments. So a
CUDA graph stays valid when the cache grows, or is freed and allocated again.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.gpu.attention import (
    MASKED,
    dot,
    load_rows,
    online_softmax,
    padded,
    shape_constants,
    softcap,
    store_rows,
)
from burnish.model.attention import AttentionSpec
from burnish.model.kv_cache import PAGE, KVCache, LayerCache, QueryBlocks
from burnish.model.paged_attention import PagedLayout

_MAX_SPLITS = 16
_MIN_KEYS_PER_SPLIT = 256
_PROGRAMS_TO_FILL_A_GPU = 2048


class TritonPagedLayout(PagedLayout):
    """A `PagedLayout` whose kernels split long sequences' keys, as in Flash-Decoding.

    Each decoding row attends to its own pages. The rows that share a prefix attend to it as one
    tile of queries, so that it is read only once. With few rows, both ranges of keys are split
    further, to keep the GPU busy. A last kernel merges the parts by their log-sum-exp.
    """

    @staticmethod
    def captured_tensors(cache: KVCache) -> list[Tensor]:
        return cache.locations

    def store(self, layer_cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        (kv_heads, rows, dim), value_dim = keys.shape, values.shape[-1]
        by_row = (x.transpose(0, 1).contiguous() for x in (keys, values))
        sizes = (kv_heads, dim, value_dim, padded(kv_heads), padded(dim), padded(value_dim))
        _write[rows,](*by_row, self.cache.locations[self.layer_index], self.slots, *sizes)

    def read(self, query: Tensor, layer_cache: LayerCache, layer: AttentionSpec) -> Tensor:
        metadata, query = self.metadata, query.contiguous()
        _, rows, heads, _ = query.shape
        kv_heads, _, value_dim = layer_cache.values.shape
        constants = shape_constants(query, kv_heads, value_dim, layer)
        location, earliest = self.cache.locations[self.layer_index], self.earliest(layer.rule)
        inputs = (query, location, self.positions, earliest, metadata.sequences)
        tables = (metadata.page_tables, metadata.page_tables.shape[1])

        # The tile heights do not depend on the batch, so the start-up check tests the same compiled
        # kernels that run later.
        def launch(
            blocks: QueryBlocks,
            splits: int,
            out: Tensor,
            lse: Tensor | None = None,
            first_part: int = 0,
            sinks: Tensor | None = layer.sinks,
            height: int = constants["BLOCK"],
        ) -> None:
            tiles = triton.cdiv(blocks.max_rows * heads // kv_heads, height)
            outputs = (out, lse, first_part, out.shape[1])
            _read[len(blocks.table), kv_heads * splits, tiles](
                *inputs, *tables, blocks.table, sinks, *outputs, height, PAGE, **constants
            )

        out = query.new_empty(1, rows, heads, value_dim)
        if len(metadata.prefill.table):
            launch(metadata.prefill, 1, out)
        if decoding := len(metadata.decode.table):
            own, shared = map(
                partial(count_splits, decoding * kv_heads), (metadata.decode, metadata.shared)
            )
            # A row that shares no prefix has parts that no program writes.
            lse = out.new_full((own + shared, decoding, heads), MASKED.value, dtype=torch.float32)
            parts = lse.new_empty(*lse.shape, value_dim)
            launch(metadata.decode, own, parts, lse, height=16)
            if shared:
                launch(metadata.shared, shared, parts, lse, first_part=own, sinks=None)
            sizes = (2 * _MAX_SPLITS, value_dim, padded(value_dim))
            _merge[decoding * heads,](parts, lse, out, own + shared, *sizes)
        return out


def count_splits(programs: int, blocks: QueryBlocks) -> int:
    """Return the number of parts to split each block's keys into, to keep the GPU busy.

    `programs` is the number of Triton programs that would run without splitting. The result depends
    only on shapes, which are fixed in a CUDA graph.
    """
    wanted = triton.cdiv(_PROGRAMS_TO_FILL_A_GPU, programs)
    return min(wanted, _MAX_SPLITS, triton.cdiv(blocks.max_keys, _MIN_KEYS_PER_SPLIT))


# fmt: off
@triton.jit
def _find_cache(location, like):
    """Return a layer's pointers to keys and values, of the type of `like`, and its slot count."""
    keys = tl.load(location).to(tl.pointer_type(like.dtype.element_ty))
    values = tl.load(location + 1).to(tl.pointer_type(like.dtype.element_ty))
    # The compiler needs to know the alignment in order to use wide loads.
    return tl.multiple_of(keys, 16), tl.multiple_of(values, 16), tl.load(location + 2)


@triton.jit
def _write(
    new_keys, new_values, location, slots,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    HEADS_PAD: tl.constexpr, PAD: tl.constexpr, V_PAD: tl.constexpr,
):
    """Store one row's keys and values, [rows, KV_HEADS, dim], in its slot of the cache."""
    keys, values, cache_size = _find_cache(location, new_keys)
    row, heads = tl.program_id(0), tl.arange(0, HEADS_PAD)
    source, present = row * KV_HEADS + heads, heads < KV_HEADS
    target = heads * cache_size + tl.load(slots + row)
    k = load_rows(new_keys + source * DIM, present, DIM, PAD)
    store_rows(keys + target * DIM, present, k, DIM, PAD)
    v = load_rows(new_values + source * V_DIM, present, V_DIM, V_PAD)
    store_rows(values + target * V_DIM, present, v, V_DIM, V_PAD)


@triton.jit(do_not_specialize=["width", "first_part", "part_rows"])
def _read(
    query, location, positions, earliest, sequences, page_tables, width, blocks, sinks,
    result, lse, first_part, part_rows, HEIGHT: tl.constexpr, PAGE: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr, PAD: tl.constexpr, V_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Compute attention for one tile of queries, one KV head and one split of the keys.

    `blocks` is the table of a `QueryBlocks`. `result` is [parts, part_rows, HEADS, V_DIM], and each
    split writes its own part.
    """
    keys, values, cache_size = _find_cache(location, query)
    block = blocks + 4 * tl.program_id(0)
    kv_head, split = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS
    first_row, rows = tl.load(block).to(tl.int32), tl.load(block + 1).to(tl.int32)
    start, stop = tl.load(block + 2).to(tl.int32), tl.load(block + 3).to(tl.int32)
    pages = page_tables + tl.load(sequences + first_row) * width
    numbers = tl.program_id(2) * HEIGHT + tl.arange(0, HEIGHT)
    per_kv: tl.constexpr = HEADS // KV_HEADS
    row, head = first_row + numbers // per_kv, kv_head * per_kv + numbers % per_kv
    present, flat = numbers < rows * per_kv, row * HEADS + head
    q = load_rows(query + flat * DIM, present, DIM, PAD)
    last = tl.load(positions + row, present, other=-1).to(tl.int32)
    stop = tl.minimum(stop, tl.max(last, 0) + 1)
    first = tl.load(earliest + row, present, other=0).to(tl.int32)
    first = tl.where(present, tl.maximum(first, start), stop)
    # The keys that the tile can see are divided evenly among the splits, in whole blocks.
    start = tl.minimum(tl.min(first, 0), stop)
    span = tl.cdiv(stop - start, BLOCK * (tl.num_programs(1) // KV_HEADS)) * BLOCK
    start += split * span
    stop = tl.minimum(stop, start + span)

    out = tl.zeros((HEIGHT, V_PAD), tl.float32)
    total = tl.zeros((HEIGHT,), tl.float32)
    peak = total + MASKED
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), peak)
        total = tl.where(split == 0, total + 1, total)

    for at in range(start, stop, BLOCK):
        offsets = at + tl.arange(0, BLOCK)
        filled = offsets < stop
        page = tl.load(pages + offsets // PAGE, filled, other=0)
        index = kv_head * cache_size + page * PAGE + offsets % PAGE
        k = load_rows(keys + index * DIM, filled, DIM, PAD)
        v = load_rows(values + index * V_DIM, filled, V_DIM, V_PAD)
        scores = softcap(dot(q, tl.trans(k)) * SCALE, CAP)
        in_window = (first[:, None] <= offsets[None, :]) & (offsets[None, :] <= last[:, None])
        out, peak, total = online_softmax(out, peak, total, scores, filled[None, :] & in_window, v)
    total = tl.where(total > 0, total, 1.0)  # A row that saw no key keeps MASKED as its lse.
    flat += (first_part + split) * part_rows * HEADS
    store_rows(result + flat * V_DIM, present, out / total[:, None], V_DIM, V_PAD)
    if lse is not None:
        tl.store(lse + flat, peak + tl.log(total), present)


@triton.jit(do_not_specialize=["count"])
def _merge(
    parts, lse, result, count, MAX_PARTS: tl.constexpr, V_DIM: tl.constexpr, V_PAD: tl.constexpr
):
    """Merge the `count` partial results of one row and head, weighted by their log-sum-exp."""
    numbers, columns = tl.arange(0, MAX_PARTS), tl.arange(0, V_PAD)
    flat = numbers * tl.num_programs(0) + tl.program_id(0)
    logs = tl.load(lse + flat, numbers < count, other=MASKED)
    weights = tl.exp(logs - tl.max(logs, 0))
    outs = load_rows(parts + flat * V_DIM, logs > MASKED / 2, V_DIM, V_PAD)
    out = (tl.sum(outs * weights[:, None], 0) / tl.sum(weights, 0)).to(result.dtype.element_ty)
    tl.store(result + tl.program_id(0) * V_DIM + columns, out, columns < V_DIM)
# fmt: on
