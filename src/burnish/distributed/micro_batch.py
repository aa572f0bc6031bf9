"""A micro-batch: the inputs of one forward pass of the learner."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor
from transformers import PreTrainedModel

from burnish.distributed.pipeline_transfer import BoundaryCodec
from burnish.model import hf_internals
from burnish.model.head import HeadLookup
from burnish.model.network import LayerContext, Network
from burnish.model.prefix_tree import PrefixTree
from burnish.types import Distribution, Scores


class MicroBatchSize(NamedTuple):
    """The number of sequences and of packed tokens in a micro-batch."""

    sequences: int
    tokens: int


class BoundaryHook(Protocol):
    """Compresses one micro-batch's hidden states and gradients at boundaries between layers.

    `rows` are the tokens of the packed row that this rank holds.
    """

    def codec_at(self, layer: int, rows: slice) -> BoundaryCodec | None:
        """Return the codec for the boundary before `layer`, or None if it is not compressed."""

    def between_layers(
        self, module: PreTrainedModel, layers: range, rows: slice
    ) -> AbstractContextManager[None]:
        """Return a context in which a forward pass compresses the boundaries inside `layers`."""


@dataclass(frozen=True)
class MicroBatch:
    """Sequences packed into one row of tokens, with the tokens to score and how to run them."""

    tree: PrefixTree
    sources: list[int]
    """For each scored token, the index in the row of the token that predicts it."""
    targets: list[int]
    """The ids of the scored tokens."""
    distribution: Distribution = field(default_factory=Distribution)
    recompute: bool = False
    """Whether to use activation checkpointing."""
    indices: Sequence[int] = ()
    """Which of the caller's examples it holds, for the loss function. Empty for a dummy."""
    recall: HeadLookup | None = None
    """Looks up the logits that were already computed during sampling."""
    watch: LayerContext | None = None
    """A context around each decoder layer, which records or replays MoE routing."""
    boundary_hook: BoundaryHook | None = None
    """Set if hidden states are to be compressed between layers."""

    def with_codecs(
        self, network: Network, layers: range | None = None, rows: slice | None = None
    ) -> AbstractContextManager[None]:
        """Return a context that applies any codec between `layers`, to `rows`. None means all."""
        if not self.boundary_hook:
            return nullcontext()
        layers = layers or range(len(hf_internals.layer_stack(network.module)))
        return self.boundary_hook.between_layers(
            network.module, layers, rows or slice(0, len(self.tree.tokens))
        )

    def score(self, network: Network) -> Scores:
        """Run the forward pass, on a network without pipeline, tensor or context parallelism."""
        sources, targets = network.ids(self.sources), network.ids(self.targets)
        with network.autocast_context(), self.with_codecs(network):
            features = network.features(self.tree, self.recompute, self.watch)
            chosen = features.index_select(0, sources)
            return network.head.score(chosen, targets, self.distribution, recall=self.recall)


MicroBatchLoss = Callable[[MicroBatch, Scores], Tensor]
"""Computes the scalar to call `backward` on, from a micro-batch and its scores."""


def detach_scores(scores: Scores) -> Scores:
    """Return the scores without their autograd graph."""
    return Scores(scores.logprob.detach(), scores.entropy.detach())
