"""What a learner hands to its passes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from burnish.model.head import Recall
from burnish.model.network import Network, Watch
from burnish.model.tree import Tree
from burnish.types import Distribution, Scores


class Size(NamedTuple):
    """Of a micro-batch."""

    sequences: int
    tokens: int


@dataclass(frozen=True)
class MicroBatch:
    tree: Tree
    sources: list[int]
    targets: list[int]
    distribution: Distribution = field(default_factory=Distribution)
    recompute: bool = False
    finish: Callable[[Scores], Tensor | None] = lambda scores: None
    """Takes its scores, and gives the loss if there is one."""
    recall: Recall | None = None
    watch: Watch | None = None

    def score(self, network: Network) -> Scores:
        """On a network that has all its layers, and all of each."""
        sources, targets = network.ids(self.sources), network.ids(self.targets)
        with network.computing():
            features = network.features(self.tree, self.recompute, self.watch)
            chosen = features.index_select(0, sources)
            return network.head.score(chosen, targets, self.distribution, recall=self.recall)
