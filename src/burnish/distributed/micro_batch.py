"""What a learner hands to its passes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from burnish.codecs.coding import MicroBatchCodecs
from burnish.model import hf_internals
from burnish.model.head import Recall
from burnish.model.network import Network, Watch
from burnish.model.prefix_tree import PrefixTree
from burnish.types import Distribution, Scores


class MicroBatchSize(NamedTuple):
    """Of a micro-batch."""

    sequences: int
    tokens: int


@dataclass(frozen=True)
class MicroBatch:
    tree: PrefixTree
    sources: list[int]
    targets: list[int]
    distribution: Distribution = field(default_factory=Distribution)
    recompute: bool = False
    finish: Callable[[Scores], Tensor | None] = lambda scores: None
    """Takes its scores, and gives the loss if there is one."""
    recall: Recall | None = None
    watch: Watch | None = None
    coding: MicroBatchCodecs | None = None

    def coded(
        self, network: Network, layers: range | None = None, rows: slice | None = None
    ) -> AbstractContextManager[None]:
        """The context for a forward pass through these layers on these tokens, or else all."""
        if not self.coding:
            return nullcontext()
        layers = layers or range(len(hf_internals.layer_stack(network.module)))
        return self.coding.within(network.module, layers, rows or slice(0, len(self.tree.tokens)))

    def score(self, network: Network) -> Scores:
        """On a network that has all its layers, and all of each."""
        sources, targets = network.ids(self.sources), network.ids(self.targets)
        with network.computing(), self.coded(network):
            features = network.features(self.tree, self.recompute, self.watch)
            chosen = features.index_select(0, sources)
            return network.head.score(chosen, targets, self.distribution, recall=self.recall)
