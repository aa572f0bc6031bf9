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
from burnish.model.head import LogProbHead
from burnish.model.prefix_tree import PrefixTree, Segment
from burnish.types import Distribution, Scores


def pad_tree(tree: PrefixTree, multiple: int) -> PrefixTree:
    """Pad the tree to a multiple of `multiple` tokens.

    The padding is a separate sequence, so no real token attends to it, and it is never scored.
    """
    length, extra = len(tree.tokens), -len(tree.tokens) % multiple
    if not extra:
        return tree
    segments = [*tree.segments, Segment(length, length + extra, None)]
    return PrefixTree(
        tree.tokens + [0] * extra, [*tree.positions, *range(extra)], segments, tree.paths
    )


@dataclass(frozen=True)
class Ulysses:
    """Wraps an attention layout with all-to-alls that switch between token and head sharding."""

    inner: AttentionLayout
    axis: ParallelAxis

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        """Compute attention over all ranks' tokens, and return the output for this rank's tokens.

        KV heads are repeated until the number of ranks divides them. If it does not divide the
        query heads either, each query head gets its own KV head, and the heads are zero-padded.
        """
        ranks, heads, kv_heads = self.axis.size, query.shape[1], key.shape[1]
        repeated_kv_heads = heads if heads % ranks else math.lcm(kv_heads, ranks)
        if repeated_kv_heads > kv_heads:
            key, value = (
                x.repeat_interleave(repeated_kv_heads // kv_heads, 1) for x in (key, value)
            )
        if layer.sinks is not None:
            layer = replace(layer, sinks=self.axis.own(layer.sinks, 0))
        out = self.inner.attend(*map(self._shard_by_heads, (query, key, value)), layer)  # type: ignore[call-arg,arg-type]
        by_rank = out[0].unflatten(1, (ranks, -1)).transpose(0, 1)
        return self.axis.all_to_all(by_rank).flatten(0, 1)[None, :heads]

    def _shard_by_heads(self, x: Tensor) -> Tensor:
        """Reshard [1, heads, local tokens, dim] to [1, local heads, tokens, dim]."""
        ranks, heads = self.axis.size, x.shape[1]
        by_rank = padded(x[0], 0, heads + -heads % ranks).unflatten(0, (ranks, -1))
        return self.axis.all_to_all(by_rank).transpose(0, 1).flatten(1, 2)[None]


def score(
    head: LogProbHead,
    features: Tensor,
    sources: Tensor,
    targets: Tensor,
    distribution: Distribution,
    axis: ParallelAxis,
) -> Scores:
    """Compute the scores of all `targets` from each rank's chunk of the hidden `features`.

    Every rank gets all the scores, because a loss may depend on a whole response. The output head's
    work is divided evenly, even if the first rank holds only prompt tokens.
    """
    chosen = axis.gather(features, 0).index_select(0, axis.own(sources, 0))
    own = head.score(chosen, axis.own(targets, 0), distribution)
    return Scores(*(axis.gather(column, 0)[: len(targets)] for column in own))
