"""The paged KV cache, and the tables that tell a decoding pass where each sequence's keys lie.

A prompt's keys stand once, in the pages of its *slot*. A running response has a *row* of the
batch, and takes pages as it grows. Nothing moves when one ends: its pages are free again.
"""

import heapq
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE = 16
"""In tokens."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class CacheCapacity(NamedTuple):
    slots: int
    rows: int
    prompt_tokens: int
    new_tokens: int
    lanes: int
    """The most rows that continue one slot."""

    @property
    def pages(self) -> int:
        return self.slots * pages_for(self.prompt_tokens) + self.rows * pages_for(self.new_tokens)


class SequencePosition(NamedTuple):
    """A running sequence: sample number `sample` of the prompt in `slot`."""

    slot: int
    sample: int
    length: int
    """The length of its response, with the newest token, which the model has not seen yet."""


class LayerCache(NamedTuple):
    """One layer's cache. Each [kv heads, pages * PAGE, dim]; unused places hold anything."""

    keys: Tensor
    values: Tensor


class DecodeMetadata(NamedTuple):
    """A batch of running sequences, as tensors. Page tables are padded with page 0."""

    slots: Tensor
    """[rows]: for each row, a number into the three tables that follow."""
    prompt_lengths: Tensor
    prompt_pages: Tensor
    members: Tensor
    """[slots, lanes]: the rows that continue each slot, then -1."""
    lengths: Tensor
    """[rows]: as in `SequencePosition`."""
    row_pages: Tensor


def locate(pages: Tensor, places: Tensor) -> Tensor:
    """From page tables [n, pages] and places in those sequences [n, k], to places in a store."""
    return pages.gather(1, places // PAGE) * PAGE + places % PAGE


class KVCache:
    """Page 0 is never given out: rows that only pad a batch write there."""

    def __init__(self, capacity: CacheCapacity) -> None:
        self.capacity = capacity
        self.layers: list[LayerCache] = []
        # The lowest first, so that on a CPU the memory of pages never needed stays untouched.
        self._free = list(range(1, capacity.pages + 1))
        self._prompts: dict[Hashable, list[int]] = {}
        self._rows: dict[Hashable, list[int]] = {}
        self._prompt_lengths: dict[int, int] = {}

    def add_layer(self, key: Tensor, value: Tensor) -> None:
        """Make room for one more layer, whose keys and values are like these."""
        places = (self.capacity.pages + 1) * PAGE
        self.layers.append(
            LayerCache(*(x.new_empty(x.shape[1], places, x.shape[3]) for x in (key, value)))
        )

    def place_prompt(self, slot: int, length: int) -> list[int]:
        """Give `slot` to a new prompt. Returns where in a store each of its tokens goes."""
        self._release(self._prompts, slot)
        self._prompt_lengths[slot] = length
        return _places(self._hold(self._prompts, slot, length), length)

    def places_of(self, cursor: SequencePosition) -> list[int]:
        """Where in a store a seated sequence lies, as far as the model has seen it."""
        runs = (
            (self._prompts[cursor.slot], self._prompt_lengths[cursor.slot]),
            (self._rows.get(cursor[:2], []), cursor.length - 1),
        )
        return [place for pages, length in runs for place in _places(pages, length)]

    def seat(
        self, cursors: Sequence[SequencePosition], steps: int, padded: int | None = None
    ) -> DecodeMetadata:
        """Hold pages for `steps` more passes over `cursors`, and free those of all other rows.

        With `padded`, the tables have that many rows and shapes that depend on nothing else.
        """
        for ended in self._rows.keys() - {cursor[:2] for cursor in cursors}:
            self._release(self._rows, ended)
        row_pages = [self._hold(self._rows, c[:2], c.length + steps - 1) for c in cursors]
        members: dict[int, list[int]] = {}
        for row, cursor in enumerate(cursors):
            members.setdefault(cursor.slot, []).append(row)
        numbers = {slot: number for number, slot in enumerate(members)}
        prompt_pages = [self._prompts[slot] for slot in members]

        if padded is None:
            rows, slots = len(cursors), len(members)
            widths = [max(map(len, x)) for x in (prompt_pages, members.values(), row_pages)]
        else:
            most = self.capacity
            rows, slots = padded, min(padded, most.slots)
            widths = [pages_for(most.prompt_tokens), most.lanes, pages_for(most.new_tokens)]
        return DecodeMetadata(
            slots=_table([[numbers[cursor.slot] for cursor in cursors]], 1, rows)[0],
            prompt_lengths=_table([[self._prompt_lengths[slot] for slot in members]], 1, slots)[0],
            prompt_pages=_table(prompt_pages, slots, widths[0]),
            members=_table(list(members.values()), slots, widths[1], fill=-1),
            lengths=_table([[cursor.length for cursor in cursors]], 1, rows, fill=1)[0],
            row_pages=_table(row_pages, rows, widths[2]),
        )

    def _hold(self, owners: dict[Hashable, list[int]], owner: Hashable, tokens: int) -> list[int]:
        pages = owners.setdefault(owner, [])
        pages += [heapq.heappop(self._free) for _ in range(pages_for(tokens) - len(pages))]
        return pages

    def _release(self, owners: dict[Hashable, list[int]], owner: Hashable) -> None:
        for page in owners.pop(owner, []):
            heapq.heappush(self._free, page)


def _places(pages: list[int], length: int) -> list[int]:
    return [pages[place // PAGE] * PAGE + place % PAGE for place in range(length)]


def _table(lines: Sequence[list[int]], height: int, width: int, fill: int = 0) -> Tensor:
    table = np.full((height, width), fill, np.int64)
    for number, line in enumerate(lines):
        table[number, : len(line)] = line
    return torch.from_numpy(table)
