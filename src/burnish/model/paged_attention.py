"""Paged attention in plain PyTorch: prefill writes the KV cache, and decoding reads it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count

import torch
from torch import Tensor

from burnish.model import attention
from burnish.model.attention import AttentionMaskRule, AttentionSpec, PartialAttention
from burnish.model.kv_cache import PAGE, DecodeMetadata, KVCache, LayerCache, to_cache_indices
from burnish.model.prefix_tree import PrefixTree
from burnish.model.tree_attention import TreeLayout


class PrefillLayout:
    """Attends over a prefix tree of prompts, and writes each prompt's KV to its cache slot."""

    def __init__(
        self, cache: KVCache, tree: PrefixTree, slots: Sequence[int], inner: TreeLayout
    ) -> None:
        self._cache = cache
        self._inner = inner
        self._layer_index = count()
        self.positions = inner.positions
        paths = zip(slots, tree.paths, strict=True)
        targets = [i for slot, path in paths for i in cache.allocate_prompt(slot, len(path))]
        self._targets = self.positions.new_tensor(targets)
        self._sources = self.positions.new_tensor([i for path in tree.paths for i in path])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        index = next(self._layer_index)
        if index == len(self._cache.layers):
            self._cache.add_layer(key, value)
        for cached, new in zip(self._cache.layers[index], (key, value), strict=True):
            cached.index_copy_(1, self._targets, new[0].index_select(1, self._sources))
        return self._inner.attend(query, key, value, layer)


class DecodeLayout:
    """Attention for one decode step, in which each row of the batch has one new token.

    A row attends separately to its response's pages and to its prompt's pages, and the two results
    are merged. All rows with the same prompt query it together, so a step reads each prompt once.
    """

    def __init__(self, cache: KVCache, metadata: DecodeMetadata) -> None:
        self.metadata = metadata
        self.positions = metadata.prompt_lengths[metadata.slots] + metadata.lengths - 1
        self._layers = iter(cache.layers)
        self.newest = to_cache_indices(metadata.row_pages, metadata.lengths[:, None] - 1)[:, 0]
        self._masks: dict[tuple[AttentionMaskRule, int], list[Tensor]] = {}
        self._earliest: dict[AttentionMaskRule, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        layer_cache = self.next_layer_cache()
        layer_cache.keys.index_copy_(1, self.newest, key[0])
        layer_cache.values.index_copy_(1, self.newest, value[0])
        return self.read(query.transpose(1, 2), layer_cache, layer).transpose(1, 2)

    def next_layer_cache(self) -> LayerCache:
        """Return the next attention layer's cache. Each layer must call this once, in order."""
        return next(self._layers)

    def earliest(self, rule: AttentionMaskRule) -> Tensor:
        """Return the first position that each row attends to, which is how kernels take a mask."""
        if rule not in self._earliest:
            pages = self.metadata.prompt_pages.shape[1] + self.metadata.row_pages.shape[1]
            self._earliest[rule] = rule.earliest(self.positions, pages * PAGE)
        return self._earliest[rule]

    def read(self, query: Tensor, layer_cache: LayerCache, layer: AttentionSpec) -> Tensor:
        """Attend to the cache, mapping [1, rows, heads, dim] to [1, rows, heads, value dim].

        The C and Triton kernels override this method.
        """
        # The query heads of one KV head are treated as its queries: [rows, kv heads, group, dim].
        query = query[0].unflatten(1, (len(layer_cache.keys), -1))
        mask_key = (layer.rule, query.shape[2])
        if mask_key not in self._masks:
            visible = (self._response_mask(layer.rule), self._prompt_mask(*mask_key))
            self._masks[mask_key] = [attention.make_mask(keys, query) for keys in visible]
        row_mask, slot_mask = self._masks[mask_key]

        response = attention.attend(
            query, *_gather(layer_cache, self._response_indices), layer.scoring, row_mask
        )
        total = PartialAttention(response.out.float(), response.lse)
        slot_queries = query[self.metadata.members].transpose(1, 2).flatten(2, 3)
        prompt = attention.attend(
            slot_queries, *_gather(layer_cache, self._prompt_indices), layer.scoring, slot_mask
        )
        row_index = (self.metadata.slots, slice(None), self._index_in_slot)
        attention.merge_into(
            total, PartialAttention(*(x.unflatten(2, (-1, mask_key[1]))[row_index] for x in prompt))
        )
        if layer.sinks is not None:
            sinks = layer.sinks.view(query.shape[1:3])
            attention.merge_into(total, PartialAttention(torch.zeros_like(total.out), sinks))
        return total.out.flatten(1, 2).unsqueeze(0).to(query.dtype)

    @cached_property
    def _response_indices(self) -> Tensor:
        return _padded_indices(self.metadata.row_pages, self.metadata.lengths)

    @cached_property
    def _prompt_indices(self) -> Tensor:
        return _padded_indices(self.metadata.prompt_pages, self.metadata.prompt_lengths)

    @cached_property
    def _index_in_slot(self) -> Tensor:
        """Each row's index among the rows that share its prompt."""
        rows = torch.arange(len(self.positions), device=self.positions.device)
        return (self.metadata.members[self.metadata.slots] == rows[:, None]).int().argmax(1)

    def _response_mask(self, rule: AttentionMaskRule) -> Tensor:
        """Return the mask over each row's response tokens, [rows, 1, 1, longest response]."""
        metadata = self.metadata
        offsets = torch.arange(self._response_indices.shape[1], device=self.positions.device)
        keys = metadata.prompt_lengths[metadata.slots, None] + offsets
        filled = offsets < metadata.lengths[:, None]
        return (filled & rule.sees(self.positions[:, None], keys))[:, None, None]

    def _prompt_mask(self, rule: AttentionMaskRule, group_size: int) -> Tensor:
        """Return the mask over prompts, [slots, 1, rows per slot * group or 1, longest prompt]."""
        keys = torch.arange(self._prompt_indices.shape[1], device=self.positions.device)
        mask = keys < self.metadata.prompt_lengths[:, None, None]
        if not rule.causal:
            queries = self.positions[self.metadata.members, None]
            mask = (mask & rule.sees(queries, keys)).repeat_interleave(group_size, dim=1)
        return mask[:, None]


def _padded_indices(pages: Tensor, lengths: Tensor) -> Tensor:
    """Return the cache indices of each sequence's tokens, [n, longest].

    A short sequence is padded with its last index. Unused cache entries may hold NaN, which a mask
    would not remove.
    """
    indices = torch.arange(pages.shape[1] * PAGE, device=pages.device)
    return to_cache_indices(pages, indices.minimum(lengths[:, None] - 1).clamp_min(0))


def _gather(layer_cache: LayerCache, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Gather the keys and values at `indices`, each as [n, kv heads, longest, dim]."""
    heads, size = layer_cache.keys.shape[:2]
    starts = torch.arange(0, heads * size, size, device=indices.device)
    flat_indices = indices[:, None] + starts[:, None]
    keys, values = (
        torch.nn.functional.embedding(flat_indices, x.flatten(0, 1)) for x in layer_cache
    )
    return keys, values
