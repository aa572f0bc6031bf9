"""Decides which ranks hold which part of each weight, and loads only those parts.

This needs only the weights' shapes, so memory planning can use it without loading the model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.distributed import expert_parallel, tensor_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_parallel import partition_layers, stage_of_layers
from burnish.model import hf_layers, hf_weights, moe
from burnish.model.loading import sample_weight_values

ShardSelector = Callable[[str, Tensor], Tensor | None]
"""Maps a weight's name and full value to this rank's shard, or to None if it holds none."""


@dataclass(frozen=True)
class ParameterPlacement:
    """How one weight is distributed over the ranks."""

    shape: torch.Size
    """The shape of the full weight."""
    trained: bool
    layer: int | None
    """The index of its decoder layer, or None if it is outside the layers."""
    stages: tuple[int, ...]
    """The pipeline stages that hold it."""
    is_expert: bool
    """Whether it is an expert's weight, split by `parallel.expert` and not `parallel.tensor`."""
    split_dim: int | None
    """The dimension that tensor or expert parallelism splits, or None if neither does."""
    dtype: torch.dtype = torch.float32
    """The dtype in which its shards are stored."""

    def piece(self, values: Tensor, axis: ParallelAxis) -> Tensor:
        """Return this rank's tensor- or expert-parallel slice of the full `values`, as a view."""
        if self.split_dim is None:
            return values
        own = axis.chunk(values.shape[self.split_dim])
        return values.narrow(self.split_dim, own.start, own.stop - own.start)

    def axes(self, dims: ParallelDims) -> tuple[ParallelAxis, ParallelAxis]:
        """Return the weight's tensor- or expert-parallel axis, and its FSDP2 sharding axis."""
        return (dims.expert, dims.expert_shards) if self.is_expert else (dims.tensor, dims.shards)

    def local_piece(self, dims: ParallelDims, values: Tensor | None = None) -> Tensor:
        """Return this rank's tensor- or expert-parallel slice of the full weight `values`.

        Without `values`, it returns a meta tensor with the slice's shape.
        """
        values = torch.empty(self.shape, device="meta") if values is None else values
        return self.piece(values, self.axes(dims)[0])

    def local_shard(self, dims: ParallelDims, piece: Tensor) -> Tensor:
        """Return this rank's FSDP2 shard of `piece`, its tensor- or expert-parallel slice."""
        return piece[self.axes(dims)[1].chunk(len(piece))]


Placements = dict[Tensor, ParameterPlacement]


def find_placements(module: PreTrainedModel, layout: ParallelConfig) -> Placements:
    """Compute how `layout` distributes each parameter, in the order of `module.parameters()`."""
    stack, every_stage = hf_layers.layer_stack(module), tuple(range(layout.pipeline))
    layers = {weight: n for n, layer in enumerate(stack) for weight in layer.parameters()}
    layer_stages, last = stage_of_layers(len(stack), layout), every_stage[-1]
    stages: dict[Tensor, tuple[int, ...]] = {x: (layer_stages[n],) for x, n in layers.items()}
    stages |= dict.fromkeys(module.get_input_embeddings().parameters(), (0,))
    for weight in module.get_output_embeddings().parameters():  # A tied weight is on both ends.
        stages[weight] = tuple(sorted({*stages.get(weight, ()), last}))

    split_dims = tensor_parallel.find_split_dims(module) if layout.tensor > 1 else {}
    split_dims |= expert_parallel.find_split_dims(module) if layout.expert > 1 else {}
    moe_layers = moe.expert_modules(module) if layout.tensor > 1 or layout.expert > 1 else []
    routed = {weight for experts in moe_layers for weight in experts.parameters()}
    return {
        weight: ParameterPlacement(
            weight.shape,
            weight.requires_grad,
            layers.get(weight),
            # Small weights outside the layers, such as the final norm, are on every stage.
            stages.get(weight, every_stage),
            weight in routed,
            split_dims.get(weight),
        )
        for weight in module.parameters()
    }


def stage_layer_ranges(module: PreTrainedModel, layout: ParallelConfig) -> list[range]:
    """Return the range of layers in each virtual pipeline stage, in model order."""
    layers = len(hf_layers.layer_stack(module))
    return partition_layers(layers, layout.pipeline * layout.virtual_stages)


class LoadedShard(NamedTuple):
    """What a rank keeps of one weight after loading it."""

    values: Tensor | None
    """This rank's shard, or None if it holds none."""
    fingerprint_bytes: bytes
    """A sample of the full weight's values, for the model's fingerprint."""


@contextmanager
def keep_local_shards(
    select_shard: ShardSelector, device: torch.device
) -> Iterator[dict[Tensor, LoadedShard]]:
    """Keep only this rank's shard of each parameter that is loaded inside this context.

    `from_pretrained` still does the reading, because it knows how files map to parameters. As it
    sets each parameter, a hook copies the shard into the yielded dictionary. The hook then points
    the parameter at a placeholder on `device`, the first weight of the same kind: every layer's
    `q_proj` shares one tensor, and so on. The resulting model takes the memory of one layer plus
    the embeddings, and it can still run, which the start-up checks need.
    """
    kept: dict[Tensor, LoadedShard] = {}
    placeholders: dict[object, Tensor] = {}

    def keep_shard(name: str, weight: nn.Parameter) -> None:
        if weight in kept:
            return
        values = weight.data
        kind = (*name.split(".")[-2:], values.shape)
        if hf_weights.is_loaded(weight):
            shard = select_shard(name, values)
            copied = None if shard is None else shard.clone()
            kept[weight] = LoadedShard(copied, sample_weight_values(values))
            if kind not in placeholders:
                # Copy it, or the placeholder would keep its file memory-mapped.
                placeholders[kind] = values.to(device, copy=True)
        # This also covers weights that were not read, which would otherwise get random values.
        if kind in placeholders:
            weight.data = placeholders[kind]
            setattr(weight, hf_weights.LOADED, True)

    with hf_weights.watching_parameters(keep_shard):
        yield kept
