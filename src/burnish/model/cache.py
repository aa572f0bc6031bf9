"""The KV cache of shared-prefix decoding, and the two layouts that fill and read it.

A prompt's keys stand once, in a *slot*. A running sequence has a *row* for its response's keys.
A new token attends to its row and to its slot, and the two parts are merged. All the sequences
of a slot query it together, so a step reads each prompt once.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.model import kernels
from burnish.model.attention import TreeLayout
from burnish.model.kernels import Part
from burnish.model.layout import Layer, Rule
from burnish.model.tree import Tree

_FIRST_ROW_LENGTH = 64


class Capacity(NamedTuple):
    slots: int
    rows: int
    prompt_tokens: int
    """The length of a slot."""
    new_tokens: int
    """The length that a row may grow to."""


class LayerCache(NamedTuple):
    """Each [slots or rows, kv heads, length, dim]. Unused places are masked, and always finite."""

    slot_keys: Tensor
    slot_values: Tensor
    row_keys: Tensor
    row_values: Tensor


class KVCache:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.layers: list[LayerCache] = []
        self.prompt_lengths = [0] * capacity.slots
        self._row_length = min(_FIRST_ROW_LENGTH, capacity.new_tokens)

    def add_layer(self, key: Tensor, value: Tensor) -> None:
        """Make room for one more layer, whose keys and values are like these."""
        sizes = (
            (self.capacity.slots, self.capacity.prompt_tokens),
            (self.capacity.rows, self._row_length),
        )
        stores = (
            x.new_zeros(n, x.shape[1], length, x.shape[3])
            for n, length in sizes
            for x in (key, value)
        )
        self.layers.append(LayerCache(*stores))

    def grow_rows(self, length: int) -> None:
        """Rows start short and double, so a high limit on responses costs nothing until used."""
        if length <= self._row_length:
            return
        extra = min(2 * length, self.capacity.new_tokens) - self._row_length
        self._row_length += extra
        for index, layer in enumerate(self.layers):
            longer = (torch.nn.functional.pad(x, (0, 0, 0, extra)) for x in layer[2:])
            self.layers[index] = LayerCache(layer.slot_keys, layer.slot_values, *longer)

    def move_row(self, source: int, target: int, length: int) -> None:
        for layer in self.layers:
            for store in (layer.row_keys, layer.row_values):
                store[target, :, :length] = store[source, :, :length]


class PrefillLayout:
    """Attends over a tree of prompts, and leaves each prompt's keys and values in its slot."""

    def __init__(
        self, cache: KVCache, tree: Tree, slots: Sequence[int], device: torch.device
    ) -> None:
        self._cache = cache
        self._tree_layout = TreeLayout(tree, device)
        self._calls = count()
        owners: list[int] = []
        for slot, path in zip(slots, tree.paths, strict=True):
            cache.prompt_lengths[slot] = len(path)
            owners += [slot] * len(path)
        self.positions = self._tree_layout.positions
        self._sources = torch.tensor([i for path in tree.paths for i in path], device=device)
        self._targets = (
            torch.tensor(owners, device=device),
            slice(None),
            self.positions[self._sources],
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        index = next(self._calls)
        if index == len(self._cache.layers):
            self._cache.add_layer(key, value)
        stores = self._cache.layers[index]
        stores.slot_keys[self._targets] = key[0].transpose(0, 1)[self._sources]
        stores.slot_values[self._targets] = value[0].transpose(0, 1)[self._sources]
        return self._tree_layout.attend(query, key, value, layer)


class DecodeLayout:
    """One new token for each of the cache's first rows. Row i continues slot `slots[i]`, and
    holds `lengths[i]` tokens once the new one is in."""

    def __init__(
        self, cache: KVCache, slots: Sequence[int], lengths: Sequence[int], device: torch.device
    ) -> None:
        self._layers = iter(cache.layers)
        self._longest_row = max(lengths)
        self._longest_prompt = max(cache.prompt_lengths[slot] for slot in slots)
        # A slot's queries stand side by side, each in a lane.
        taken: Counter[int] = Counter()
        lanes = []
        for slot in slots:
            lanes.append(taken[slot])
            taken[slot] += 1
        self._grid = (max(slots) + 1, max(lanes) + 1)
        self._slots, self._lanes, self._newest, self._prompt_lengths = (
            torch.tensor(values, device=device)
            for values in (slots, lanes, [n - 1 for n in lengths], cache.prompt_lengths)
        )
        self._rows = torch.arange(len(slots), device=device)
        self.positions = self._prompt_lengths[self._slots] + self._newest
        self._masks: dict[tuple[Rule, int], list[Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        stores = next(self._layers)
        stores.row_keys[self._rows, :, self._newest] = key[0].transpose(0, 1)
        stores.row_values[self._rows, :, self._newest] = value[0].transpose(0, 1)

        # The heads that share a KV head count as its queries: [rows, kv heads, sharers, dim].
        query = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        kind = (layer.rule, query.shape[2])
        if kind not in self._masks:
            visible = (self._visible_in_rows(layer.rule), self._visible_in_slots(*kind))
            self._masks[kind] = [kernels.make_mask(keys, query) for keys in visible]
        row_mask, slot_mask = self._masks[kind]

        used = (slice(len(query)), slice(None), slice(self._longest_row))
        own = kernels.attend(
            query, stores.row_keys[used], stores.row_values[used], layer.scoring, row_mask
        )
        total = Part(own.out.float(), own.lse)
        kernels.merge_into(total, self._attend_slots(query, stores, layer, slot_mask))
        if layer.sinks is not None:
            sinks = layer.sinks.view(query.shape[1:3])
            kernels.merge_into(total, Part(torch.zeros_like(total.out), sinks))
        return total.out.flatten(1, 2).transpose(0, 1).unsqueeze(0).to(value.dtype)

    def _attend_slots(self, query: Tensor, stores: LayerCache, layer: Layer, mask: Tensor) -> Part:
        slots, lanes = self._grid
        mine = (self._slots, slice(None), self._lanes)
        grid = query.new_zeros(slots, query.shape[1], lanes, *query.shape[2:])
        grid[mine] = query
        used = (slice(slots), slice(None), slice(self._longest_prompt))
        keys, values = stores.slot_keys[used], stores.slot_values[used]
        part = kernels.attend(grid.flatten(2, 3), keys, values, layer.scoring, mask)
        return Part(*(x.unflatten(2, (lanes, -1))[mine] for x in part))

    def _visible_in_rows(self, rule: Rule) -> Tensor:
        """[rows, 1, 1, longest row]"""
        offsets = torch.arange(self._longest_row, device=self.positions.device)
        keys = self._prompt_lengths[self._slots, None] + offsets
        filled = offsets <= self._newest[:, None]
        return (filled & rule.sees(self.positions[:, None], keys))[:, None, None]

    def _visible_in_slots(self, rule: Rule, sharers: int) -> Tensor:
        """[slots, 1, lanes * sharers or 1, longest prompt]"""
        keys = torch.arange(self._longest_prompt, device=self.positions.device)
        mask = keys < self._prompt_lengths[: self._grid[0], None, None]
        if not rule.causal:
            queries = self.positions.new_zeros(self._grid)
            queries[self._slots, self._lanes] = self.positions
            mask = (mask & rule.sees(queries[..., None], keys)).repeat_interleave(sharers, dim=1)
        return mask[:, None]
