"""The paged KV cache's tensors, and the metadata that locates a batch's tokens in them.

A sequence keeps its keys and values in pages of `PAGE` tokens, which its *page table* lists.
Sequences with a common prefix share that prefix's pages. A *slot* is a token's index in a layer's
tensors: page * PAGE + offset. `inference/block_manager.py` hands out the pages.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burnish.model.device import copy_to_device, int64_tensor

PAGE = 16
"""The number of tokens in a page (the block size, in vLLM's terms)."""
MAX_RUNNING = 256
"""The maximum number of sequences that the engine runs at once. There is a limit because each
sequence's logits take memory outside the KV cache's budget."""
_MAX_SHARING_ROWS = 32
"""The most sequences that attend to a shared prefix as one block."""


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold this many tokens."""
    return -(-tokens // PAGE)


def slot_of(pages: Sequence[int], position: int) -> int:
    """Return the slot of the token at `position`, in a sequence with the page table `pages`."""
    return pages[position // PAGE] * PAGE + position % PAGE


class TokenSpan(NamedTuple):
    """The tokens [start, stop) of one sequence, which a forward pass runs."""

    request_id: int
    tokens: Sequence[int]
    """All of the sequence's tokens, including the cached ones before `start`."""
    pages: Sequence[int]
    start: int
    stop: int
    image_ends: Sequence[int] = ()
    """The position of the last token of each image in the sequence."""

    @property
    def size(self) -> int:
        return self.stop - self.start


class LayerCache(NamedTuple):
    """One layer's keys and values, each [kv heads, slots, dim]. Unused slots are uninitialized."""

    keys: Tensor
    values: Tensor

    def read(self, slots: Tensor) -> "LayerCache":
        return LayerCache(self.keys.index_select(1, slots), self.values.index_select(1, slots))

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        self.keys.index_copy_(1, slots, keys)
        self.values.index_copy_(1, slots, values)


class KVCache:
    """The key and value tensors of all layers, for the pages 1 to `pages`.

    Page 0 belongs to no sequence, because rows that only pad a batch write to it.
    """

    def __init__(self, pages: int) -> None:
        self.pages = pages
        self.layers: list[LayerCache] = []
        self.locations: list[Tensor] = []
        """For each layer, on the device: the addresses of its keys and values, and its number of
        slots. These tensors never move, so a CUDA graph can find the cache through them."""

    def layer(self, index: int, key: Tensor, value: Tensor) -> LayerCache:
        """Return a layer's cache. Its first use sizes it for inputs [1, kv heads, tokens, dim]."""
        if index == len(self.layers):
            self.layers.append(LayerCache(self._allocate(key[0]), self._allocate(value[0])))
            self.locations.append(_locate(self.layers[index]))
        return self.layers[index]

    def resize(self, pages: int) -> None:
        """Reallocate the cache with `pages` pages, one layer at a time, keeping those that fit."""
        self.pages = pages
        for index, old in enumerate(self.layers):
            self.layers[index] = new = LayerCache(*map(self._allocate, old))
            self.locations[index].copy_(_locate(new))
            for target, source in zip(new, old, strict=True):
                target[:, : source.shape[1]] = source[:, : target.shape[1]]

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), (self.pages + 1) * PAGE, like.shape[2])


def _locate(layer_cache: LayerCache) -> Tensor:
    keys, values = layer_cache
    return copy_to_device(
        torch.tensor([keys.data_ptr(), values.data_ptr(), keys.shape[1]]), keys.device
    )


class QueryBlocks(NamedTuple):
    """A table of attention blocks. A block is consecutive query rows and a range of cached keys."""

    table: Tensor
    """[blocks, 4]: the first row, the number of rows, and the first and end positions of the keys.
    The page table is that of the first row. No row attends beyond its own position."""
    max_rows: int
    max_keys: int


_NO_BLOCKS = QueryBlocks(torch.zeros(0, 4, dtype=torch.long), 0, 0)


@dataclass(frozen=True)
class BatchMetadata:
    """The tensors that describe a forward pass over the paged cache. Each token is one row."""

    positions: Tensor
    """[rows]: each token's position in its sequence."""
    sequences: Tensor
    """[rows]: each token's index into `page_tables`."""
    page_tables: Tensor
    """[sequences, pages], padded with page 0."""
    state_slots: Tensor
    """[sequences]: each sequence's slot in the `StateCache`. It is empty unless a CUDA graph
    decodes a hybrid model."""
    copies: Tensor
    """[2, n]: the source and target slots of the copies that each layer makes after writing its new
    tokens. If a shared prefix ends in the middle of a page, the shared part of that page is copied
    to the sequence's own page."""
    decode: QueryBlocks
    """One block for each sequence that runs a single token. These are the first rows."""
    shared: QueryBlocks
    """One block for each prefix that several decoding rows share. The `decode` blocks of those rows
    cover only the keys after the prefix."""
    prefill: QueryBlocks
    """One block for each sequence that runs several tokens."""
    rope_shifts: Tensor
    """[rows]: what earlier images add to each token's position in RoPE. It is 0 without M-RoPE."""

    @property
    def tensors(self) -> list[Tensor]:
        blocks = (self.decode, self.shared, self.prefill)
        own = [self.positions, self.sequences, self.page_tables, self.state_slots, self.copies]
        return [*own, self.rope_shifts, *(x.table for x in blocks)]

    def to(self, device: torch.device) -> "BatchMetadata":
        if device == self.positions.device:
            return self
        moved = (x.to(device) for x in self.tensors)
        positions, sequences, page_tables, state_slots, copies, shifts, *tables = moved
        pairs = zip((self.decode, self.shared, self.prefill), tables, strict=True)
        decode, shared, prefill = (x._replace(table=table) for x, table in pairs)
        return BatchMetadata(
            positions, sequences, page_tables, state_slots, copies, decode, shared, prefill, shifts
        )

    def padded(self, rows: int, pages: int) -> "BatchMetadata":
        """Pad a decode-only batch for a CUDA graph.

        The padded shapes depend only on `rows` and `pages`.
        """

        def pad(x: Tensor, *shape: int) -> Tensor:
            result = x.new_zeros(shape)
            result[tuple(map(slice, x.shape))] = x
            return result

        decode = pad(self.decode.table, rows, 4)
        decode[:, 0], decode[:, 1], decode[:, 3] = torch.arange(rows), 1, pages * PAGE
        shared = pad(self.shared.table, rows // 2, 4)
        return replace(
            self,
            positions=pad(self.positions, rows),
            rope_shifts=pad(self.rope_shifts, rows),
            sequences=torch.arange(rows),
            page_tables=pad(self.page_tables, rows, pages),
            state_slots=pad(self.state_slots, rows if len(self.state_slots) else 0),
            decode=QueryBlocks(decode, 1, pages * PAGE),
            shared=QueryBlocks(shared, min(rows, _MAX_SHARING_ROWS), pages * PAGE),
        )


def order_spans(spans: Sequence[TokenSpan]) -> list[TokenSpan]:
    """Order a batch for attention: single tokens first, with shared prefixes side by side."""
    return sorted(spans, key=lambda span: (span.size > 1, span.pages))


def build_metadata(
    spans: Sequence[TokenSpan], copies: Sequence[tuple[int, int]], with_query_blocks: bool = True
) -> BatchMetadata:
    """Build the `BatchMetadata` of a forward pass over `spans`, sorted by `order_spans`.

    `copies` lists the (source, target) pairs of cache slots to copy.
    """
    page_tables = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int64)
    for table, span in zip(page_tables, spans, strict=True):
        table[: len(span.pages)] = span.pages
    positions = [position for span in spans for position in range(span.start, span.stop)]
    sequences = [index for index, span in enumerate(spans) for _ in range(span.start, span.stop)]
    blocks = _split_queries(spans, page_tables) if with_query_blocks else [_NO_BLOCKS] * 3
    decode, shared, prefill = blocks
    return BatchMetadata(
        positions=int64_tensor(positions),
        sequences=int64_tensor(sequences),
        page_tables=torch.from_numpy(page_tables),
        state_slots=int64_tensor([]),
        copies=int64_tensor([[source for source, _ in copies], [target for _, target in copies]]),
        decode=decode,
        shared=shared,
        prefill=prefill,
        rope_shifts=int64_tensor([0] * len(positions)),
    )


def _split_queries(spans: Sequence[TokenSpan], page_tables: np.ndarray) -> list[QueryBlocks]:
    """Return the `decode`, `shared` and `prefill` blocks of a `BatchMetadata`."""
    sizes = [span.size for span in spans]
    decoding = sizes.count(1)
    positions = [span.start for span in spans[:decoding]]
    shared = list(_find_shared_prefixes(page_tables[:decoding], positions))
    starts = [0] * len(spans)
    for first, rows, _, stop in shared:
        starts[first : first + rows] = [stop] * rows
    stops = [len(span.pages) * PAGE for span in spans]
    own = list(zip(accumulate(sizes, initial=0), sizes, starts, stops, strict=False))
    return [_make_blocks(own[:decoding]), _make_blocks(shared), _make_blocks(own[decoding:])]


def _find_shared_prefixes(
    page_tables: np.ndarray, positions: Sequence[int]
) -> Iterator[tuple[int, int, int, int]]:
    """Group neighboring rows by a prefix of whole pages. Yields a `QueryBlocks` row for each group.

    A row joins the group before it if that saves reading pages, unless it shares much more with
    the row after it. So a short system prompt does not merge groups that have longer prompts.
    """
    past = np.array(positions, np.int64) // PAGE
    equal = (page_tables[1:] == page_tables[:-1]).cumprod(1).sum(1)
    with_next = [*np.minimum(equal, np.minimum(past[1:], past[:-1])).tolist(), 0]
    first = 0
    while first < len(positions):
        rows, pages = 1, with_next[first]
        while rows < _MAX_SHARING_ROWS and first + rows < len(positions):
            joined = min(pages, with_next[first + rows - 1])
            if rows * joined <= (rows - 1) * pages or with_next[first + rows] > 2 * joined:
                break
            rows, pages = rows + 1, joined
        if rows > 1:
            yield first, rows, 0, pages * PAGE
        first += rows


def _make_blocks(blocks: Sequence[tuple[int, int, int, int]]) -> QueryBlocks:
    return QueryBlocks(
        int64_tensor(blocks).view(-1, 4),
        max((rows for _, rows, _, _ in blocks), default=0),
        max((stop - start for _, _, start, stop in blocks), default=0),
    )
