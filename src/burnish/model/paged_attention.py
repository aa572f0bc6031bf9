"""The two layouts that fill and read the paged cache."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count

import torch
from torch import Tensor

from burnish.model import attention
from burnish.model.attention import AttentionMaskRule, AttentionSpec, PartialAttention
from burnish.model.kv_cache import PAGE, DecodeMetadata, KVCache, LayerCache, locate
from burnish.model.prefix_tree import PrefixTree
from burnish.model.tree_attention import TreeLayout


class PrefillLayout:
    """Attends over a tree of prompts, and leaves each prompt's keys and values in its slot."""

    def __init__(
        self, cache: KVCache, tree: PrefixTree, slots: Sequence[int], inner: TreeLayout
    ) -> None:
        self._cache = cache
        self._inner = inner
        self._calls = count()
        self.positions = inner.positions
        paths = zip(slots, tree.paths, strict=True)
        targets = [place for slot, path in paths for place in cache.place_prompt(slot, len(path))]
        self._targets = self.positions.new_tensor(targets)
        self._sources = self.positions.new_tensor([i for path in tree.paths for i in path])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        index = next(self._calls)
        if index == len(self._cache.layers):
            self._cache.add_layer(key, value)
        for store, new in zip(self._cache.layers[index], (key, value), strict=True):
            store.index_copy_(1, self._targets, new[0].index_select(1, self._sources))
        return self._inner.attend(query, key, value, layer)


class DecodeLayout:
    """One new token for each row. It attends to its own pages and to its slot's, and the two parts
    are merged. All the rows of a slot query it together, so a pass reads each prompt once."""

    def __init__(self, cache: KVCache, seats: DecodeMetadata) -> None:
        self.seats = seats
        self.positions = seats.prompt_lengths[seats.slots] + seats.lengths - 1
        self._layers = iter(cache.layers)
        self.newest = locate(seats.row_pages, seats.lengths[:, None] - 1)[:, 0]
        self._masks: dict[tuple[AttentionMaskRule, int], list[Tensor]] = {}
        self._earliest: dict[AttentionMaskRule, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        stores = self.next_stores()
        stores.keys.index_copy_(1, self.newest, key[0])
        stores.values.index_copy_(1, self.newest, value[0])
        return self.read(query.transpose(1, 2), stores, layer).transpose(1, 2)

    def next_stores(self) -> LayerCache:
        """Those of the attention layer whose turn it is."""
        return next(self._layers)

    def earliest(self, rule: AttentionMaskRule) -> Tensor:
        """For kernels: the first position that each row sees."""
        if rule not in self._earliest:
            longest = (self.seats.prompt_pages.shape[1] + self.seats.row_pages.shape[1]) * PAGE
            self._earliest[rule] = rule.earliest(self.positions, longest)
        return self._earliest[rule]

    def read(self, query: Tensor, stores: LayerCache, layer: AttentionSpec) -> Tensor:
        """From [1, rows, heads, dim] to [1, rows, heads, value dim]. Kernels replace this."""
        # The heads that share a KV head count as its queries: [rows, kv heads, sharers, dim].
        query = query[0].unflatten(1, (len(stores.keys), -1))
        kind = (layer.rule, query.shape[2])
        if kind not in self._masks:
            visible = (self._visible_in_rows(layer.rule), self._visible_in_slots(*kind))
            self._masks[kind] = [attention.make_mask(keys, query) for keys in visible]
        row_mask, slot_mask = self._masks[kind]

        own = attention.attend(query, *_gather(stores, self._own_places), layer.scoring, row_mask)
        total = PartialAttention(own.out.float(), own.lse)
        grid = query[self.seats.members].transpose(1, 2).flatten(2, 3)
        shared = attention.attend(
            grid, *_gather(stores, self._prompt_places), layer.scoring, slot_mask
        )
        mine = (self.seats.slots, slice(None), self._lanes)
        attention.merge_into(
            total, PartialAttention(*(x.unflatten(2, (-1, kind[1]))[mine] for x in shared))
        )
        if layer.sinks is not None:
            sinks = layer.sinks.view(query.shape[1:3])
            attention.merge_into(total, PartialAttention(torch.zeros_like(total.out), sinks))
        return total.out.flatten(1, 2).unsqueeze(0).to(query.dtype)

    @cached_property
    def _own_places(self) -> Tensor:
        return _filled_places(self.seats.row_pages, self.seats.lengths)

    @cached_property
    def _prompt_places(self) -> Tensor:
        return _filled_places(self.seats.prompt_pages, self.seats.prompt_lengths)

    @cached_property
    def _lanes(self) -> Tensor:
        rows = torch.arange(len(self.positions), device=self.positions.device)
        return (self.seats.members[self.seats.slots] == rows[:, None]).int().argmax(1)

    def _visible_in_rows(self, rule: AttentionMaskRule) -> Tensor:
        """[rows, 1, 1, longest row]"""
        seats = self.seats
        offsets = torch.arange(self._own_places.shape[1], device=self.positions.device)
        keys = seats.prompt_lengths[seats.slots, None] + offsets
        filled = offsets < seats.lengths[:, None]
        return (filled & rule.sees(self.positions[:, None], keys))[:, None, None]

    def _visible_in_slots(self, rule: AttentionMaskRule, sharers: int) -> Tensor:
        """[slots, 1, lanes * sharers or 1, longest prompt]"""
        keys = torch.arange(self._prompt_places.shape[1], device=self.positions.device)
        mask = keys < self.seats.prompt_lengths[:, None, None]
        if not rule.causal:
            queries = self.positions[self.seats.members, None]
            mask = (mask & rule.sees(queries, keys)).repeat_interleave(sharers, dim=1)
        return mask[:, None]


def _filled_places(pages: Tensor, lengths: Tensor) -> Tensor:
    """[n, longest]. A short sequence repeats its last place: no mask would hide a stray NaN."""
    places = torch.arange(pages.shape[1] * PAGE, device=pages.device)
    return locate(pages, places.minimum(lengths[:, None] - 1).clamp_min(0))


def _gather(stores: LayerCache, places: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values as [n, kv heads, longest, dim]."""
    heads, size = stores.keys.shape[:2]
    starts = torch.arange(0, heads * size, size, device=places.device)
    lines = places[:, None] + starts[:, None]
    keys, values = (torch.nn.functional.embedding(lines, x.flatten(0, 1)) for x in stores)
    return keys, values
