"""Context parallelism, as in DeepSpeed Ulysses (Jacobs et al. 2023).

Outside attention, each rank has a contiguous chunk of the packed tokens. Inside attention, it has
all the tokens but only some of the heads. So attention sees the whole prefix tree, and prefix
sharing works as it does on one rank.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from burnish.distributed.collectives import ParallelAxis, padded
from burnish.model.attention import AttentionLayout, AttentionSpec
from burnish.model.prefix_tree import PrefixTree, Segment


def pad_tree(tree: PrefixTree, multiple: int) -> PrefixTree:
    """Pad a packed batch (a prefix tree) to a multiple of `multiple` tokens.

    The padding is a separate sequence, so no real token attends to it, and it is never scored.
    """
    length, extra = len(tree.tokens), -len(tree.tokens) % multiple
    if not extra:
        return tree
    segments = [*tree.segments, Segment(length, length + extra, None)]
    positions = [*tree.positions, *range(extra)]
    return PrefixTree(tree.tokens + [0] * extra, positions, segments, tree.paths)


@dataclass(frozen=True)
class Ulysses:
    """Wraps the attention `inner` for context parallelism, as in DeepSpeed Ulysses.

    An all-to-all before attention changes the sharding from tokens to heads. Another all-to-all
    after attention changes it back.
    """

    inner: AttentionLayout
    axis: ParallelAxis

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        """Compute attention over all ranks' tokens, and return the output for this rank's tokens.

        KV heads are repeated until their count is a multiple of the number of ranks. If the count
        of query heads is not such a multiple, each query head gets its own KV head, and heads of
        zeros are added as padding.
        """
        ranks, heads, kv_heads = self.axis.size, query.shape[1], key.shape[1]
        repeats = (heads if heads % ranks else math.lcm(kv_heads, ranks)) // kv_heads
        if repeats > 1:
            key, value = (x.repeat_interleave(repeats, 1) for x in (key, value))
        if layer.sinks is not None:
            layer = replace(layer, sinks=self.axis.local_chunk(layer.sinks, 0))
        query, key, value = map(self._shard_by_heads, (query, key, value))
        out = self.inner.attend(query, key, value, layer)
        by_rank = out[0].unflatten(1, (ranks, -1)).transpose(0, 1)
        return self.axis.all_to_all(by_rank).flatten(0, 1)[None, :heads]

    def _shard_by_heads(self, x: Tensor) -> Tensor:
        """Reshard [1, heads, local tokens, dim] to [1, local heads, tokens, dim]."""
        ranks, heads = self.axis.size, x.shape[1]
        by_rank = padded(x[0], 0, heads + -heads % ranks).unflatten(0, (ranks, -1))
        return self.axis.all_to_all(by_rank).transpose(0, 1).flatten(1, 2)[None]
