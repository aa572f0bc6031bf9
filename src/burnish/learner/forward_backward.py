"""How a network's passes are run: on its own, or in step with other ranks."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.micro_batch import MicroBatch, MicroBatchSize
from burnish.distributed.parallel_dims import ParallelDims, mesh_of, reporters
from burnish.distributed.pipeline_parallel import Pipeline
from burnish.distributed.pipeline_stage import PipelineStage
from burnish.distributed.pipeline_transfer import BoundaryCodec
from burnish.distributed.placement import parts_of
from burnish.distributed.weights import ModelWeights
from burnish.model import hf_internals, moe_experts, value_head
from burnish.model.network import Network
from burnish.model.prefix_tree import build_tree


class ForwardBackward:
    """Of a network that is whole."""

    may_repeat = True
    """Whether a pass that failed can be run again."""
    reports = True
    """Whether this rank is the one to give its work's scores and loss."""
    world = ParallelAxis()
    stages = 1
    loss_scale = 1.0
    """What to multiply a loss by, where each rank that has it differentiates it."""
    token_share = 1.0
    """One over the number of ranks that have a token's hidden state."""
    sum_scale = 1.0
    """As `loss_scale`, for a term that is a sum over ranks."""

    def __init__(self, network: Network, weights: ModelWeights | None = None) -> None:
        self.network = network
        self.weights = weights or ModelWeights(network.module)

    def agree(self, sizes: Sequence[MicroBatchSize]) -> list[MicroBatchSize]:
        """From this rank's micro-batches, to the largest that any rank has in each pass."""
        return list(sizes)

    def run(self, micro_batches: Iterable[MicroBatch]) -> None:
        """Each is finished, and its loss leaves a gradient in the parameters."""
        for batch in micro_batches:
            if (loss := batch.finish(self._score(batch))) is not None:
                loss.backward()

    def _score(self, batch: MicroBatch) -> Any:
        return batch.score(self.network)


class _Root(nn.Module):
    """Its forward pass takes in the head, so that FSDP holds the head's weights for both ways."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class ParallelForwardBackward(ForwardBackward):
    """In step with the other ranks of a grid."""

    may_repeat = False

    def __init__(self, network: Network, weights: ModelWeights, grid: ParallelDims) -> None:
        super().__init__(network, weights)
        self._grid, self.world, self.stages = grid, grid.world, grid.layout.pipeline
        self.reports = grid.world.index in reporters(grid.layout)

    def agree(self, sizes: Sequence[MicroBatchSize]) -> list[MicroBatchSize]:
        rounds = zip_longest(*self.world.everyone(sizes), fillvalue=MicroBatchSize(0, 0))
        most = [MicroBatchSize(*map(max, zip(*sizes, strict=True))) for sizes in rounds]
        interleaved = self._grid.layout.virtual_stages > 1
        return most + [MicroBatchSize(1, 1)] * (-len(most) % self.stages if interleaved else 0)


class FsdpForwardBackward(ParallelForwardBackward):
    """Under FSDP2, a decoder layer is gathered for as long as it runs, and the rest for a pass."""

    def __init__(self, network: Network, weights: ModelWeights, grid: ParallelDims) -> None:
        """The module holds this rank's pieces. This shards them in place."""
        super().__init__(network, weights, grid)
        layout, self._body = grid.layout, PipelineStage(grid)
        self.sum_scale = grid.shards.size  # which FSDP2 divides by
        self.loss_scale = self.sum_scale / (layout.context * layout.tensor)
        self.token_share = grid.sequence.size / layout.tensor
        self._parts = parts_of(network.module, layout)
        self._root = _shard(network, grid)
        self.network = self._with_current_head()  # which lets go of the unsharded one

    def warm_up(self) -> None:
        """FSDP settles its storage, and what is trained, in its first pass."""
        count = len(self.agree([MicroBatchSize(1, 1)]))
        with torch.no_grad():
            self.run([MicroBatch(build_tree([(1,)]), [0], [1])] * count)

    def run(self, micro_batches: Iterable[MicroBatch]) -> None:
        if self.stages > 1:
            Pipeline(self._grid, self._parts, self._forward, self._cross).run(list(micro_batches))
        else:
            super().run(micro_batches)
        self._root.reshard()  # a backward pass does, but a stage with no adapter has none

    def _score(self, batch: MicroBatch) -> Any:
        if self._grid.layout.needs_shared_tier:
            return self._forward(batch, self._parts[0], None)
        return self._root(lambda: batch.score(self._with_current_head()))

    def _forward(self, batch: MicroBatch, layers: range, hidden: Tensor | None) -> Any:
        return self._root(lambda: self._body.run(self._with_current_head(), batch, layers, hidden))

    def _cross(self, batch: MicroBatch, layer: int) -> BoundaryCodec:
        rows, config = self._body.rows(batch.tree), self.network.module.config.get_text_config()
        coded = batch.coding.cross(layer, rows) if batch.coding else None
        return coded or BoundaryCodec(rows.stop - rows.start, config.hidden_size)

    def _with_current_head(self) -> Network:
        network = self.network
        if network.head.weight is None:
            return network
        layer = value_head.head_layer(network)
        return replace(network, head=replace(network.head, weight=layer.weight, bias=layer.bias))


def _shard(network: Network, grid: ParallelDims) -> Any:
    module, layout, kind = network.module, grid.layout, grid.device.type
    # Nothing changes a layer's output in place, which is what it warns of.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    offload = CPUOffloadPolicy(kind != "cpu") if layout.offload == "parameters" else OffloadPolicy()

    def shard(unit: nn.Module, axis: ParallelAxis, dtype: torch.dtype | None) -> Any:
        # Left to autocast, every layer's cast weights would be kept for the backward pass.
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        mesh = mesh_of(kind, axis)
        return fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload)

    for bank in moe_experts.banks(module) if layout.tensor > 1 or layout.expert > 1 else ():
        shard(bank, grid.expert_shards, network.dtype)
    for router in moe_experts.routers(module) if network.dtype != torch.float32 else ():
        shard(router, grid.shards, None)
    for layer in reversed(hf_internals.decoder_layers(module)):
        if any(True for _ in layer.parameters()):
            shard(layer, grid.shards, network.dtype)
    root = shard(_Root(module), grid.shards, None)
    # For experts that got no token. In a pipeline, it would also reduce what has not run yet.
    if hasattr(root, "set_reduce_scatter_unused_params") and layout.pipeline == 1:
        root.set_reduce_scatter_unused_params(True)
    return root
