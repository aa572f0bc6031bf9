"""The forward and backward passes over micro-batches, in one process or across ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.data_parallel import apply_fsdp
from burnish.distributed.micro_batch import MicroBatch, MicroBatchLoss, detach_scores
from burnish.distributed.parallel_dims import ParallelDims, reporting_ranks
from burnish.distributed.pipeline_parallel import Pipeline, PipelineStage
from burnish.distributed.placement import stage_layer_ranges
from burnish.distributed.weights import ModelWeights
from burnish.model import multimodal, value_head
from burnish.model.network import Network
from burnish.types import Scores


class MicroBatchSize(NamedTuple):
    """The number of sequences and of packed tokens in a micro-batch."""

    sequences: int
    tokens: int


class ForwardBackward:
    """Runs forward and backward passes on an unsharded model. Subclasses run them across ranks."""

    can_retry = True
    """Whether a pass can be run again after it ran out of memory."""
    is_reporter = True
    """Whether this rank returns scores and the loss.

    Among the ranks that get the same examples, exactly one does.
    """
    world = ParallelAxis()
    num_stages = 1
    loss_scale = 1.0
    """The factor to multiply the loss by, so that the reduced gradient is a sum over all examples.

    It cancels the backend's averaging of gradients, and divides by the number of ranks that compute
    the same loss.
    """
    token_weight = 1.0
    """A token's weight in statistics: 1 / the number of ranks that hold its hidden state."""
    aux_loss_scale = 1.0
    """The factor to multiply the MoE auxiliary loss by, to cancel the averaging of gradients.

    Unlike `loss_scale`, it corrects for no duplicates, because each rank computes its own term.
    """

    def __init__(self, network: Network, weights: ModelWeights | None = None) -> None:
        self.network = network
        self.weights = weights or ModelWeights(network.module)

    def align_sizes(self, sizes: Sequence[MicroBatchSize]) -> list[MicroBatchSize]:
        """Return, for each micro-batch index, the largest size that it has on any rank.

        All ranks must run the same number of passes, so the result may be longer than `sizes`.
        """
        return list(sizes)

    def run(
        self, micro_batches: Iterable[MicroBatch], loss_fn: MicroBatchLoss | None = None
    ) -> list[Scores]:
        """Run each micro-batch forward and, with a `loss_fn`, backward. Gradients accumulate.

        Returns each micro-batch's scores, detached. In a pipeline, only the last stage has any.
        """
        results = []
        for batch in micro_batches:
            scores = self.forward(batch)
            results.append(detach_scores(scores))
            if loss_fn:
                loss = loss_fn(batch, scores)
                loss.backward()
        return results

    def forward(self, batch: MicroBatch) -> Scores:
        """Return the log-prob and the entropy of each scored token in a micro-batch."""
        return batch.score(self.network)


class ParallelForwardBackward(ForwardBackward):
    """The base class for distributed backends, whose ranks all run each micro-batch in step."""

    can_retry = False

    def __init__(self, network: Network, weights: ModelWeights, dims: ParallelDims) -> None:
        super().__init__(network, weights)
        self._dims, self.world, self.num_stages = dims, dims.world, dims.layout.pipeline
        self.is_reporter = dims.world.index in reporting_ranks(dims.layout)

    def align_sizes(self, sizes: Sequence[MicroBatchSize]) -> list[MicroBatchSize]:
        per_pass = zip_longest(*self.world.gather_objects(sizes), fillvalue=MicroBatchSize(0, 0))
        largest = [MicroBatchSize(*map(max, zip(*sizes, strict=True))) for sizes in per_pass]
        if self._dims.layout.virtual_stages > 1:  # Interleaving needs a multiple of the stages.
            largest += [MicroBatchSize(1, 1)] * (-len(largest) % self.num_stages)
        return largest

    @torch.no_grad()
    def run_probe(self, batch: MicroBatch) -> list[Scores]:
        """Run `batch` forward on all ranks, as many times as the pipeline schedule needs."""
        return self.run([batch] * len(self.align_sizes([MicroBatchSize(1, 1)])))


class FsdpForwardBackward(ParallelForwardBackward):
    """Runs forward and backward passes under FSDP2, with any other kinds of parallelism."""

    def __init__(self, network: Network, weights: ModelWeights, dims: ParallelDims) -> None:
        """Apply FSDP2 in place. The module must already be split along the other parallel axes."""
        super().__init__(network, weights, dims)
        layout, self._stage = dims.layout, PipelineStage(dims)
        self.aux_loss_scale = dims.shards.size  # FSDP2 divides gradients by this.
        self.loss_scale = self.aux_loss_scale / (layout.context * layout.tensor)
        self.token_weight = dims.sequence.size / layout.tensor
        self._chunks = stage_layer_ranges(network.module, layout)
        self._root = apply_fsdp(network, dims)
        self.network = self._with_current_head()  # This releases the unsharded head weight.

    def run(
        self, micro_batches: Iterable[MicroBatch], loss_fn: MicroBatchLoss | None = None
    ) -> list[Scores]:
        if self.num_stages > 1:
            width = self.network.module.config.get_text_config().hidden_size
            pipeline = Pipeline(self._dims, self._chunks, width, self._run_chunk, [*micro_batches])
            results = pipeline.run(loss_fn)
        else:
            results = super().run(micro_batches, loss_fn)
        # A backward pass also reshards, but under LoRA a stage without an adapter runs no backward
        # pass.
        self._root.reshard()
        return results

    def forward(self, batch: MicroBatch) -> Scores:
        if self._dims.layout.needs_packed_path:
            return self._run_chunk(batch, self._chunks[0], None)
        return self._root(lambda: self._score(batch))

    def _score(self, batch: MicroBatch) -> Scores:
        scores = batch.score(network := self._with_current_head())
        # All ranks must reduce the same gradients, so add a trained vision tower's weights to the
        # autograd graph even if this micro-batch has no image.
        towers = multimodal.tower_parameters(network.module) if network.image_encoder else []
        if used := [weight.flatten()[0] for weight in towers if weight.requires_grad]:
            return scores._replace(logprob=scores.logprob + 0 * torch.stack(used).sum())
        return scores

    def _run_chunk(self, batch: MicroBatch, layers: range, hidden: Tensor | None) -> Any:
        return self._root(lambda: self._stage.run(self._with_current_head(), batch, layers, hidden))

    def _with_current_head(self) -> Network:
        """Return the network with its head bound to the output layer's current parameters.

        FSDP2 replaces the parameter objects whenever it gathers or reshards them.
        """
        network = self.network
        if network.head.weight is None:
            return network
        layer = value_head.head_layer(network)
        return replace(network, head=replace(network.head, weight=layer.weight, bias=layer.bias))
