"""Which ranks hold which part of each weight. It needs only shapes, so a plan can use it too."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.distributed import expert_parallel, tensor_parallel, vocab_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.pipeline_schedule import cut_layers, stage_of_layers
from burnish.model import hf_internals, moe_experts


@dataclass(frozen=True)
class ParameterPlacement:
    """A weight is cut into pieces, which ranks compute with. FSDP2 shards each piece's rows."""

    shape: torch.Size
    trained: bool
    layer: int | None
    stages: tuple[int, ...]
    routed: bool
    """An expert's. It is cut along `parallel.expert`; any other along `parallel.tensor`."""
    cut: int | None
    """The dimension, if it is cut."""

    def piece(self, values: Tensor, axis: ParallelAxis) -> Tensor:
        if self.cut is None:
            return values
        own = axis.chunk(values.shape[self.cut])
        return values.narrow(self.cut, own.start, own.stop - own.start)


def find_places(
    module: PreTrainedModel, layout: ParallelConfig
) -> dict[Tensor, ParameterPlacement]:
    """In the order of its parameters."""
    stack, stages = hf_internals.layer_stack(module), range(layout.pipeline)
    layers = {weight: n for n, layer in enumerate(stack) for weight in layer.parameters()}
    stage_of = [(stage,) for stage in stage_of_layers(len(stack), layout)]
    ends: dict[Tensor, tuple[int, ...]] = {}
    for end, stage in ((module.get_input_embeddings(), 0), (module.get_output_embeddings(), -1)):
        for weight in end.parameters():
            ends[weight] = tuple(sorted({*ends.get(weight, ()), stages[stage]}))

    cuts = tensor_parallel.cuts(module) | vocab_parallel.cuts(module) if layout.tensor > 1 else {}
    cuts |= expert_parallel.cuts(module) if layout.expert > 1 else {}
    banks = moe_experts.banks(module) if layout.tensor > 1 or layout.expert > 1 else []
    routed = {weight for bank in banks for weight in bank.parameters()}
    return {
        weight: ParameterPlacement(
            weight.shape,
            weight.requires_grad,
            layers.get(weight),
            # The small weights outside the layers, such as the last norm, are on every stage.
            stage_of[layers[weight]] if weight in layers else ends.get(weight, tuple(stages)),
            weight in routed,
            cuts.get(weight),
        )
        for weight in module.parameters()
    }


def parts_of(module: PreTrainedModel, layout: ParallelConfig) -> list[range]:
    return cut_layers(
        len(hf_internals.layer_stack(module)), layout.pipeline * layout.virtual_stages
    )
