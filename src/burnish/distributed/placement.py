"""Decides which ranks hold which part of each weight.

It needs only shapes, so memory planning can use it without loading the model.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.distributed import expert_parallel, tensor_parallel, vocab_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.pipeline_schedule import partition_layers, stage_of_layers
from burnish.model import hf_internals, moe_experts


@dataclass(frozen=True)
class ParameterPlacement:
    """How one weight is distributed over the ranks.

    Tensor or expert parallelism splits the weight into pieces, and a rank computes with one piece.
    FSDP2 then shards the rows of each piece.
    """

    shape: torch.Size
    """The shape of the full weight."""
    trained: bool
    layer: int | None
    """The index of its decoder layer, or None if it is outside the layers."""
    stages: tuple[int, ...]
    """The pipeline stages that hold it."""
    routed: bool
    """Whether it is an expert's weight, split by `parallel.expert` and not `parallel.tensor`."""
    cut: int | None
    """The dimension along which it is split, or None if it is replicated."""

    def piece(self, values: Tensor, axis: ParallelAxis) -> Tensor:
        """Return a view of this rank's piece of the full `values`."""
        if self.cut is None:
            return values
        own = axis.chunk(values.shape[self.cut])
        return values.narrow(self.cut, own.start, own.stop - own.start)


def find_placements(
    module: PreTrainedModel, layout: ParallelConfig
) -> dict[Tensor, ParameterPlacement]:
    """Compute the placement of every parameter, in the order of `module.parameters()`."""
    stack, stages = hf_internals.layer_stack(module), range(layout.pipeline)
    layers = {weight: n for n, layer in enumerate(stack) for weight in layer.parameters()}
    stage_of = [(stage,) for stage in stage_of_layers(len(stack), layout)]
    embedding_stages: dict[Tensor, tuple[int, ...]] = {}
    for embedding, stage in (
        (module.get_input_embeddings(), 0),
        (module.get_output_embeddings(), -1),
    ):
        for weight in embedding.parameters():
            embedding_stages[weight] = tuple(
                sorted({*embedding_stages.get(weight, ()), stages[stage]})
            )

    split_dims: dict[Tensor, int] = {}
    if layout.tensor > 1:
        split_dims |= tensor_parallel.find_split_dims(module) | vocab_parallel.find_split_dims(
            module
        )
    if layout.expert > 1:
        split_dims |= expert_parallel.find_split_dims(module)
    banks = moe_experts.banks(module) if layout.tensor > 1 or layout.expert > 1 else []
    routed = {weight for bank in banks for weight in bank.parameters()}
    return {
        weight: ParameterPlacement(
            weight.shape,
            weight.requires_grad,
            layers.get(weight),
            # Small weights outside the layers, such as the final norm, are on every stage.
            stage_of[layers[weight]]
            if weight in layers
            else embedding_stages.get(weight, tuple(stages)),
            weight in routed,
            split_dims.get(weight),
        )
        for weight in module.parameters()
    }


def stage_layer_ranges(module: PreTrainedModel, layout: ParallelConfig) -> list[range]:
    """Return the range of layers in each virtual pipeline stage, in model order."""
    return partition_layers(
        len(hf_internals.layer_stack(module)), layout.pipeline * layout.virtual_stages
    )
