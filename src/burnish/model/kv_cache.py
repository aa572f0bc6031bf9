"""The paged KV cache: its page allocator, and the page tables for a decode step.

Each prompt is stored once, in the pages of a *slot*. Each running response is a *row* of the batch,
and gets more pages as it grows. When a response ends, its pages are freed and no data moves. A
*cache index* is a token's index in a layer's tensors: page * PAGE + offset.
"""

import heapq
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE = 16
"""The number of tokens in a page (the block size, in vLLM's terms)."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class CacheCapacity(NamedTuple):
    """The limits that a KV cache is sized for."""

    slots: int
    """The maximum number of prompts in the cache at once."""
    rows: int
    """The maximum number of running responses."""
    prompt_tokens: int
    new_tokens: int
    rows_per_slot: int
    """The maximum number of running responses to one prompt."""

    @property
    def pages(self) -> int:
        return self.slots * pages_for(self.prompt_tokens) + self.rows * pages_for(self.new_tokens)


class SequencePosition(NamedTuple):
    """A running sequence: sample number `sample` of the prompt in `slot`."""

    slot: int
    sample: int
    length: int
    """The response's length, including the newest token, which the model has not seen yet."""


class LayerCache(NamedTuple):
    """One layer's keys and values, each [kv heads, pages * PAGE, dim]. It is not initialized."""

    keys: Tensor
    values: Tensor


class DecodeMetadata(NamedTuple):
    """The tensors that describe a decode step's batch. Page tables are padded with page 0."""

    slots: Tensor
    """[rows]: each row's index into the next three tables."""
    prompt_lengths: Tensor
    prompt_pages: Tensor
    """[slots, pages]: the prompts' page tables."""
    members: Tensor
    """[slots, rows per slot]: the rows that continue each prompt, padded with -1."""
    lengths: Tensor
    """[rows]: each row's `SequencePosition.length`."""
    row_pages: Tensor
    """[rows, pages]: the responses' page tables."""


def to_cache_indices(pages: Tensor, offsets: Tensor) -> Tensor:
    """Map token offsets [n, k] within n sequences to cache indices, by page tables [n, pages]."""
    return pages.gather(1, offsets // PAGE) * PAGE + offsets % PAGE


class KVCache:
    """The key and value tensors of all layers, and the allocator of their pages.

    Page 0 is never allocated, because rows that only pad a batch write to it.
    """

    def __init__(self, capacity: CacheCapacity) -> None:
        self.capacity = capacity
        self.layers: list[LayerCache] = []
        # This heap gives out the lowest page first, so that on a CPU unneeded pages use no memory.
        self._free_list = list(range(1, capacity.pages + 1))
        self._prompts: dict[Hashable, list[int]] = {}
        self._rows: dict[Hashable, list[int]] = {}
        self._prompt_lengths: dict[int, int] = {}

    def add_layer(self, key: Tensor, value: Tensor) -> None:
        """Allocate one more layer's cache, with the heads, size and dtype of `key` and `value`."""
        size = (self.capacity.pages + 1) * PAGE
        self.layers.append(
            LayerCache(*(x.new_empty(x.shape[1], size, x.shape[3]) for x in (key, value)))
        )

    def allocate_prompt(self, slot: int, length: int) -> list[int]:
        """Allocate pages for a new prompt in `slot`, and return its tokens' cache indices."""
        self._free_pages(self._prompts, slot)
        self._prompt_lengths[slot] = length
        return _cache_indices(self._allocate(self._prompts, slot, length), length)

    def cache_indices(self, sequence: SequencePosition) -> list[int]:
        """Return the cache indices of a sequence's prompt and of its response's cached tokens."""
        runs = (
            (self._prompts[sequence.slot], self._prompt_lengths[sequence.slot]),
            (self._rows.get(sequence[:2], []), sequence.length - 1),
        )
        return [index for pages, length in runs for index in _cache_indices(pages, length)]

    def allocate_batch(
        self, sequences: Sequence[SequencePosition], steps: int, padded: int | None = None
    ) -> DecodeMetadata:
        """Allocate pages for `steps` decode steps of `sequences`, and return their page tables.

        The pages of all other responses are freed. With `padded`, the tables have that many rows,
        and their shapes depend only on the capacity, as CUDA graphs require.
        """
        for ended in self._rows.keys() - {sequence[:2] for sequence in sequences}:
            self._free_pages(self._rows, ended)
        row_pages = [self._allocate(self._rows, s[:2], s.length + steps - 1) for s in sequences]
        members: dict[int, list[int]] = {}
        for row, sequence in enumerate(sequences):
            members.setdefault(sequence.slot, []).append(row)
        slot_indices = {slot: index for index, slot in enumerate(members)}
        prompt_pages = [self._prompts[slot] for slot in members]

        if padded is None:
            rows, slots = len(sequences), len(members)
            widths = [max(map(len, x)) for x in (prompt_pages, members.values(), row_pages)]
        else:
            cap = self.capacity
            rows, slots = padded, min(padded, cap.slots)
            widths = [pages_for(cap.prompt_tokens), cap.rows_per_slot, pages_for(cap.new_tokens)]
        return DecodeMetadata(
            slots=_table([[slot_indices[sequence.slot] for sequence in sequences]], 1, rows)[0],
            prompt_lengths=_table([[self._prompt_lengths[slot] for slot in members]], 1, slots)[0],
            prompt_pages=_table(prompt_pages, slots, widths[0]),
            members=_table(list(members.values()), slots, widths[1], fill=-1),
            lengths=_table([[sequence.length for sequence in sequences]], 1, rows, fill=1)[0],
            row_pages=_table(row_pages, rows, widths[2]),
        )

    def _allocate(
        self, owners: dict[Hashable, list[int]], owner: Hashable, tokens: int
    ) -> list[int]:
        """Extend the page list of `owner` until it can hold `tokens` tokens, and return it."""
        pages = owners.setdefault(owner, [])
        pages += [heapq.heappop(self._free_list) for _ in range(pages_for(tokens) - len(pages))]
        return pages

    def _free_pages(self, owners: dict[Hashable, list[int]], owner: Hashable) -> None:
        for page in owners.pop(owner, []):
            heapq.heappush(self._free_list, page)


def _cache_indices(pages: list[int], length: int) -> list[int]:
    return [pages[offset // PAGE] * PAGE + offset % PAGE for offset in range(length)]


def _table(lines: Sequence[list[int]], height: int, width: int, fill: int = 0) -> Tensor:
    """Stack lists of different lengths into a [height, width] tensor, padded with `fill`."""
    table = np.full((height, width), fill, np.int64)
    for index, line in enumerate(lines):
        table[index, : len(line)] = line
    return torch.from_numpy(table)
