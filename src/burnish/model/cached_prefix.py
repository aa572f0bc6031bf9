"""Reuse of a sequence's KV cache from one turn of a multi-turn episode to the next.

When a turn ends, its keys and values are copied out of the paged cache. The next turn's prefill
then runs only the tokens that were added since.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.model import attention
from burnish.model.attention import AttentionSpec
from burnish.model.kv_cache import KVCache, LayerCache
from burnish.types import TokenIds

_SCORES_PER_TILE = 2**20


class CachedPrefix(NamedTuple):
    """A copy of the keys and values of a finished sequence, except for its last token."""

    layers: list[LayerCache]
    node: int = -1
    """The node of its last cached token in the activation cache, or -1 if it has none."""

    @property
    def length(self) -> int:
        return self.layers[0].keys.shape[1]


class Continuation(NamedTuple):
    """A new prompt for a cache slot, which starts with a cached prefix."""

    slot: int
    past: CachedPrefix
    tokens: TokenIds
    """The prompt's tokens after the cached prefix."""


class ResumeLayout:
    """Prefills only the tokens after each cached prefix, and caches each whole prompt."""

    def __init__(self, cache: KVCache, prompts: Sequence[Continuation], device: torch.device):
        self._cache = cache
        self._prompts = prompts
        self._calls = count()
        wholes = [prompt.past.length + len(prompt.tokens) for prompt in prompts]
        self.edges = [0, *accumulate(len(prompt.tokens) for prompt in prompts)]
        """The boundaries between the prompts' new tokens in the packed row."""
        pairs = list(zip(prompts, wholes, strict=True))
        self.positions = torch.cat([torch.arange(p.past.length, n) for p, n in pairs]).to(device)
        places = [place for p, n in pairs for place in cache.allocate_prompt(p.slot, n)]
        self._places = self.positions.new_tensor(places).split(wholes)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        index = next(self._calls)
        if index == len(self._cache.layers):
            self._cache.add_layer(key, value)
        results: list[Tensor] = []
        runs = zip(self._prompts, pairwise(self.edges), self._places, strict=True)
        for prompt, (start, stop), places in runs:
            pairs = zip(prompt.past.layers[index], (key, value), strict=True)
            whole = LayerCache(*(torch.cat([old, new[0, :, start:stop]], 1) for old, new in pairs))
            for store, values in zip(self._cache.layers[index], whole, strict=True):
                store.index_copy_(1, places, values)
            results += _attend_last(query[:, :, start:stop], whole, layer)
        return torch.cat(results, 2).to(query.dtype)


def _attend_last(query: Tensor, whole: LayerCache, layer: AttentionSpec) -> Iterator[Tensor]:
    """Attend from the last tokens of a sequence to all of it, in tiles of bounded size."""
    length = whole.keys.shape[1]
    positions = torch.arange(length, device=query.device)
    keys, values = (x[None].to(query.dtype) for x in whole)
    height = max(1, _SCORES_PER_TILE // length)
    tiles = zip(query.split(height, 2), positions[-query.shape[2] :].split(height), strict=True)
    for tile, query_positions in tiles:
        mask = attention.make_mask(
            layer.rule.sees(query_positions[:, None], positions)[None, None], tile
        )
        total = attention.empty_part(tile, values, layer.sinks)
        attention.merge_into(total, attention.attend(tile, keys, values, layer.scoring, mask))
        yield total.out
