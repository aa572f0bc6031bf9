"""A micro-batch: the inputs of one forward pass of the learner."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from torch import Tensor

from burnish.distributed.pipeline_transfer import BoundaryHook
from burnish.model import hf_layers
from burnish.model.head import HeadLookup
from burnish.model.network import LayerContext, Network
from burnish.model.prefix_tree import PrefixTree
from burnish.types import Distribution, Scores


@dataclass
class MicroBatch:
    """Sequences packed into one row of tokens, and the tokens whose log-probs are needed.

    Labels are given by index rather than by shifting the row, because the last token of a shared
    prompt predicts the first token of several responses.
    """

    tree: PrefixTree
    predictor_rows: list[int]
    """For each scored token, the index in the row of the token that predicts it."""
    targets: list[int]
    """The ids of the scored tokens."""
    distribution: Distribution = field(default_factory=Distribution)
    recompute: bool = False
    """Whether to use activation checkpointing."""
    indices: Sequence[int] = ()
    """The indices of its training examples, for the loss function. Empty for a dummy batch."""
    head_lookup: HeadLookup | None = None
    """Supplies saved results in place of the output head's matmul, if a `PassHook` has any."""
    layer_context: LayerContext | None = None
    """A context around each decoder layer, which records or replays MoE routing."""
    boundary_hook: BoundaryHook | None = None
    """Changes the hidden states between layers, if the `LearnerHook` sets one."""

    def between_layers(
        self, network: Network, layers: range | None = None, rows: slice | None = None
    ) -> AbstractContextManager[None]:
        """Return a context in which `boundary_hook`, if set, changes the hidden states.

        The hook acts between consecutive layers of `layers`, on the tokens in `rows`. By default,
        those are all layers and all tokens.
        """
        if not self.boundary_hook:
            return nullcontext()
        layers = layers or range(len(hf_layers.layer_stack(network.module)))
        rows = rows or slice(0, len(self.tree.tokens))
        return self.boundary_hook.between_layers(network.module, layers, rows)

    def score(self, network: Network) -> Scores:
        """Compute the targets' log-probs and entropies, on a network without model parallelism."""
        predictor_rows, targets = network.ids(self.predictor_rows), network.ids(self.targets)
        with network.autocast_context(), self.between_layers(network):
            features = network.features(self.tree, self.recompute, self.layer_context)
            chosen = features.index_select(0, predictor_rows)
            return network.head.score(
                chosen, targets, self.distribution, head_lookup=self.head_lookup
            )


MicroBatchLoss = Callable[[MicroBatch, Scores], Tensor]
"""Computes the scalar to call `backward` on, from a micro-batch and its scores."""


def detach_scores(scores: Scores) -> Scores:
    """Return the scores without their autograd graph."""
    return Scores(scores.logprob.detach(), scores.entropy.detach())
