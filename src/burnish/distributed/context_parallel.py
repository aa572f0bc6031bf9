"""Context parallelism (Ulysses, Jacobs et al. 2023).

A rank has a run of the row's tokens. Within attention it has all the tokens, and some of the heads.
So attention sees the whole tree, and prefixes are shared as ever.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from burnish.distributed.collectives import ParallelAxis, padded
from burnish.model.attention_interface import AttentionLayout, AttentionSpec
from burnish.model.head import LogProbHead
from burnish.model.prefix_tree import PrefixTree, Segment
from burnish.types import Distribution, Scores


def pad_tree(tree: PrefixTree, multiple: int) -> PrefixTree:
    """The padding is a sequence of its own, which nothing sees or scores."""
    length, extra = len(tree.tokens), -len(tree.tokens) % multiple
    if not extra:
        return tree
    segments = [*tree.segments, Segment(length, length + extra, None)]
    return PrefixTree(
        tree.tokens + [0] * extra, [*tree.positions, *range(extra)], segments, tree.paths
    )


@dataclass(frozen=True)
class Ulysses:
    inner: AttentionLayout
    axis: ParallelAxis

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        """KV heads are repeated until the ranks divide them. If the ranks do not divide the query
        heads either, each gets its own KV head, and heads of zeros make up the number."""
        ranks, heads, kv_heads = self.axis.size, query.shape[1], key.shape[1]
        wanted = heads if heads % ranks else math.lcm(kv_heads, ranks)
        if wanted > kv_heads:
            key, value = (x.repeat_interleave(wanted // kv_heads, 1) for x in (key, value))
        if layer.sinks is not None:
            layer = replace(layer, sinks=self.axis.own(layer.sinks, 0))
        out = self.inner.attend(*map(self._by_heads, (query, key, value)), layer)  # type: ignore[call-arg,arg-type]
        by_rank = out[0].unflatten(1, (ranks, -1)).transpose(0, 1)
        return self.axis.exchange(by_rank).flatten(0, 1)[None, :heads]

    def _by_heads(self, x: Tensor) -> Tensor:
        """From [1, heads, own tokens, dim] to [1, own heads, tokens, dim]."""
        ranks, heads = self.axis.size, x.shape[1]
        by_rank = padded(x[0], 0, heads + -heads % ranks).unflatten(0, (ranks, -1))
        return self.axis.exchange(by_rank).transpose(0, 1).flatten(1, 2)[None]


def score(
    head: LogProbHead,
    features: Tensor,
    sources: Tensor,
    targets: Tensor,
    distribution: Distribution,
    axis: ParallelAxis,
) -> Scores:
    """From this rank's `features` to all the scores, which a loss over whole responses needs.

    Ranks share the head's work evenly, though the first may hold nothing but a prompt.
    """
    chosen = axis.gather(features, 0).index_select(0, axis.own(sources, 0))
    own = head.score(chosen, axis.own(targets, 0), distribution)
    return Scores(*(axis.gather(column, 0)[: len(targets)] for column in own))
