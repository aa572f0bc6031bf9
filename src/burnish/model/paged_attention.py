"""Attention over the paged KV cache, in plain PyTorch. One pass may both prefill and decode."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.model import attention
from burnish.model.attention import AttentionMaskRule, AttentionSpec, PartialAttention
from burnish.model.kv_cache import PAGE, BatchMetadata, KVCache, LayerCache, QueryBlocks


class _PaddedBlocks(NamedTuple):
    """Query blocks of different sizes, padded so that they run as one batch."""

    rows: Tensor
    """[blocks, max rows]: each block's query rows. A short block repeats its last row."""
    present: Tensor
    """[blocks, max rows]: false where `rows` is only padding."""
    slots: Tensor
    """[blocks, max keys]: the cache slots of each block's keys. A short block repeats its last
    slot, as an unused slot may hold NaN."""
    mask: Tensor
    """[blocks, 1, queries or 1, max keys]"""


class PagedLayout:
    """The `AttentionLayout` of the inference engine: it caches the new tokens, and then attends.

    A decoding row attends separately to its own pages and to the prefix that it shares, and the
    two results are merged. The rows that share a prefix query it together, so it is read once.
    The C and Triton kernels are subclasses.
    """

    needs_query_blocks = True
    """Whether the layout reads the `QueryBlocks` of its metadata, which take time to build."""

    def __init__(self, cache: KVCache, metadata: BatchMetadata) -> None:
        self.cache, self.metadata = cache, metadata
        self.positions = metadata.positions
        self.layer_index = -1
        """The attention layer that is running."""
        self._padded: dict[tuple[AttentionMaskRule, int], list[_PaddedBlocks]] = {}
        self._earliest: dict[AttentionMaskRule, Tensor] = {}

    @cached_property
    def slots(self) -> Tensor:
        """[rows]: where each new token's key and value go."""
        return self._slots_of(self.metadata.sequences, self.positions)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        layer_cache = self.next_layer_cache(key, value)
        self.write(layer_cache, key[0], value[0])
        return self.read(query.transpose(1, 2), layer_cache, layer).transpose(1, 2)

    def next_layer_cache(self, key: Tensor, value: Tensor) -> LayerCache:
        """Return the next attention layer's cache. Each layer must call this once, in order."""
        self.layer_index += 1
        return self.cache.layer(self.layer_index, key, value)

    @staticmethod
    def captured_tensors(cache: KVCache) -> list[Tensor]:
        """Return the tensors of `cache` whose addresses a CUDA graph of this layout would hold."""
        return [tensor for layer_cache in cache.layers for tensor in layer_cache]

    def earliest(self, rule: AttentionMaskRule) -> Tensor:
        """Return the start of each row's attention window, for the fast kernels."""
        if rule not in self._earliest:
            length = self.metadata.page_tables.shape[1] * PAGE
            self._earliest[rule] = rule.earliest(self.positions, length)
        return self._earliest[rule]

    def write(self, layer_cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        """Store the new keys and values, [kv heads, rows, dim], then apply `metadata.copies`."""
        self.store(layer_cache, keys, values)
        if self.metadata.copies.numel():
            sources, targets = self.metadata.copies
            layer_cache.write(targets, *layer_cache.read(sources))

    def store(self, layer_cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        """Put the new keys and values in their slots."""
        layer_cache.write(self.slots, keys, values)

    def read(self, query: Tensor, layer_cache: LayerCache, layer: AttentionSpec) -> Tensor:
        """Attend to the cache, mapping [1, rows, heads, dim] to [1, rows, heads, value dim]."""
        decoding = len(self.metadata.decode.table)
        parts = [self._decode(query[0, :decoding], layer_cache, layer)] if decoding else []
        for rows, slots in self._prefill_chunks:
            parts += _attend_last(query[:, rows].transpose(1, 2), layer_cache.read(slots), layer)
        return torch.cat(parts)[None].to(query.dtype)

    def read_prefix(self, row: int, length: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return the first `length` keys and values of the sequence that `row` belongs to.

        They are read from the cache of the layer that has just attended.
        """
        positions = torch.arange(length, device=key.device)
        slots = self._slots_of(self.metadata.sequences[row, None], positions)
        return [x[None] for x in self.load(self.cache.layers[self.layer_index], slots)]

    def load(self, layer_cache: LayerCache, slots: Tensor) -> LayerCache:
        """Return the keys and values in `slots`."""
        return layer_cache.read(slots)

    def _decode(self, query: Tensor, layer_cache: LayerCache, layer: AttentionSpec) -> Tensor:
        """Attend from the decoding rows, mapping [rows, heads, dim] to [rows, heads, value dim]."""
        # The query heads of one KV head are treated as its queries: [rows, kv heads, group, dim].
        query = query.unflatten(1, (len(layer_cache.keys), -1))
        group, plan_key = query.shape[2], (layer.rule, query.shape[2])
        if plan_key not in self._padded:
            used = (x for x in (self.metadata.decode, self.metadata.shared) if len(x.table))
            self._padded[plan_key] = [self._pad(blocks, layer.rule, query) for blocks in used]
        own, *shared = self._padded[plan_key]

        out, lse = attention.attend(query, *_gather(layer_cache, own.slots), layer, own.mask)
        total = PartialAttention(out.float(), lse)
        for blocks in shared:
            queries = query[blocks.rows].transpose(1, 2).flatten(2, 3)
            keys, values = _gather(layer_cache, blocks.slots)
            by_block = attention.attend(queries, keys, values, layer, blocks.mask)
            targets = torch.where(blocks.present, blocks.rows, len(query)).flatten()
            by_row = []
            for x, empty in zip(by_block, (0.0, -torch.inf), strict=True):
                x = x.unflatten(2, (-1, group)).transpose(1, 2).flatten(0, 1)
                with_spare_row = x.new_full((len(query) + 1, *x.shape[1:]), empty)
                by_row.append(with_spare_row.index_copy_(0, targets, x)[:-1])
            attention.merge_into(total, PartialAttention(*by_row))
        if layer.sinks is not None:
            sinks = layer.sinks.view(query.shape[1:3])
            attention.merge_into(total, PartialAttention(torch.zeros_like(total.out), sinks))
        return total.out.flatten(1, 2)

    def _pad(self, blocks: QueryBlocks, rule: AttentionMaskRule, query: Tensor) -> _PaddedBlocks:
        first, sizes, start, stop = blocks.table.T[:, :, None]
        offsets = torch.arange(blocks.max_rows, device=first.device)
        rows = first + offsets.minimum(sizes - 1).clamp_min(0)
        keys = start + torch.arange(blocks.max_keys, device=first.device)
        stop = stop.minimum(self.positions[first] + 1)
        visible = (keys < stop)[:, None]
        if not rule.causal:
            visible = visible & rule.sees(self.positions[rows, None], keys[:, None])
            visible = visible.repeat_interleave(query.shape[2], dim=1)
        slots = self._slots_of(self.metadata.sequences[first], keys.minimum(stop - 1).clamp_min(0))
        mask = attention.make_mask(visible[:, None], query)
        return _PaddedBlocks(rows, offsets < sizes, slots, mask)

    @cached_property
    def _prefill_chunks(self) -> list[tuple[slice, Tensor]]:
        """For each prefilling sequence: its rows, and the slots of all its tokens so far."""
        chunks, table = [], self.metadata.prefill.table
        for first, rows, _, _ in table.tolist() if len(table) else ():
            positions = torch.arange(int(self.positions[first]) + rows, device=table.device)
            slots = self._slots_of(self.metadata.sequences[first, None], positions)
            chunks.append((slice(first, first + rows), slots))
        return chunks

    def _slots_of(self, sequences: Tensor, positions: Tensor) -> Tensor:
        return self.metadata.page_tables[sequences, positions // PAGE] * PAGE + positions % PAGE


def _attend_last(query: Tensor, whole: LayerCache, layer: AttentionSpec) -> Iterator[Tensor]:
    """Attend from a sequence's last tokens (`query`) to all of its keys and values (`whole`).

    Yields the output in tiles of [rows, heads, value dim].
    """
    positions = torch.arange(whole.keys.shape[1], device=query.device)
    keys, values = (x[None] for x in whole)
    height = attention.tile_height(len(positions))
    tiles = zip(query.split(height, 2), positions[-query.shape[2] :].split(height), strict=True)
    for tile, queries in tiles:
        mask = attention.make_mask(layer.rule.sees(queries[:, None], positions)[None, None], tile)
        total = attention.empty_part(tile, values, layer.sinks)
        attention.merge_into(total, attention.attend(tile, keys, values, layer, mask))
        yield total.out[0].transpose(0, 1)


def _gather(layer_cache: LayerCache, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Gather the keys and values at `slots` [blocks, keys], as [blocks, kv heads, keys, dim]."""
    heads, size = layer_cache.keys.shape[:2]
    flat = slots[:, None] + torch.arange(0, heads * size, size, device=slots.device)[:, None]
    keys, values = (torch.nn.functional.embedding(flat, x.flatten(0, 1)) for x in layer_cache)
    return keys, values
