"""Running a model a token at a time, on either tier."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from burnish.model import adapter
from burnish.model.cache import Capacity, DecodeLayout, KVCache, PrefillLayout
from burnish.model.network import Network
from burnish.model.tree import build_tree
from burnish.types import TokenIds

_PREFILL_TOKENS = 4096


class Cursor(NamedTuple):
    """A running sequence: sample number `sample` of the prompt in `slot`."""

    slot: int
    sample: int
    token: int
    """The newest token of its response, which the model has not seen yet."""
    length: int
    """The length of its response, with that token."""


class Decoder(Protocol):
    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        """Put prompts in free slots. Returns the features at the last token of each."""

    def step(self, cursors: Sequence[Cursor]) -> Tensor:
        """The features at each cursor's token. A sequence that is left out has ended."""


def make_decoder(network: Network, capacity: Capacity) -> Decoder:
    return SharedDecoder(network, capacity) if network.shared else PlainDecoder(network)


class SharedDecoder:
    def __init__(self, network: Network, capacity: Capacity) -> None:
        self._network = network
        self.cache = KVCache(capacity)
        self._rows: dict[tuple[int, int], int] = {}

    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        waiting = list(prompts)
        at_once = max(1, _PREFILL_TOKENS // self.cache.capacity.prompt_tokens)
        features = []
        for first in range(0, len(waiting), at_once):
            slots = waiting[first : first + at_once]
            tree = build_tree([prompts[slot] for slot in slots])
            layout = PrefillLayout(self.cache, tree, slots, self._network.device)
            every_token = self._network.run_packed(tree.tokens, layout.positions, layout)
            features.append(every_token[[path[-1] for path in tree.paths]])
        return torch.cat(features)

    def step(self, cursors: Sequence[Cursor]) -> Tensor:
        rows = self._assign_rows(cursors)
        by_row = [cursor for _, cursor in sorted(zip(rows, cursors, strict=True))]
        slots, _, tokens, lengths = zip(*by_row, strict=True)
        self.cache.grow_rows(max(lengths))
        layout = DecodeLayout(self.cache, slots, lengths, self._network.device)
        return self._network.run_packed(tokens, layout.positions, layout)[rows]

    def _assign_rows(self, cursors: Sequence[Cursor]) -> list[int]:
        """Give the cursors the cache's first rows. Only those that stood past them move."""
        before = [self._rows.get(cursor[:2]) for cursor in cursors]
        holes = iter(sorted(set(range(len(cursors))).difference(before)))
        self._rows = {}
        for cursor, row in zip(cursors, before, strict=True):
            if row is None or row >= len(cursors):
                hole = next(holes)
                if row is not None:
                    self.cache.move_row(row, hole, cursor.length - 1)
                row = hole
            self._rows[cursor.slot, cursor.sample] = row
        return list(self._rows.values())


class PlainDecoder:
    """The stock cache. It has one slot, whose samples start together and so need no padding."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._cache: dict[str, Any] = {}
        self._samples: list[int] = []
        self._prompt_length = 0

    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        (prompt,) = prompts.values()
        features, self._cache = self._network.run_stock(prompt, use_cache=True)
        self._samples, self._prompt_length = [], len(prompt)
        return features[-1:]

    def step(self, cursors: Sequence[Cursor]) -> Tensor:
        network = self._network
        samples = [cursor.sample for cursor in cursors]
        if samples != self._samples:
            rows = [self._samples.index(sample) if self._samples else 0 for sample in samples]
            (cache,) = self._cache.values()
            cache.reorder_cache(network.ids(rows))
            self._samples = samples
        inputs = {
            "input_ids": network.ids([[cursor.token] for cursor in cursors]),
            "position_ids": network.ids([[self._prompt_length + c.length - 1] for c in cursors]),
            "use_cache": True,
        }
        features, self._cache = adapter.run_to_head(
            network.module, network.head, inputs | self._cache
        )
        return features[:, -1]
