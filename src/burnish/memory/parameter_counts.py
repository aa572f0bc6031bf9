"""Count a model's parameters by how they are sharded, and the bytes that FSDP2 all-gathers."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.distributed.placement import find_placements


class ParameterClass(NamedTuple):
    """A set of parameters that are placed on the ranks in the same way."""

    layer: int | None
    """The decoder layer, or None for the embeddings, the final norm and the head."""
    stages: tuple[int, ...]
    """The pipeline stages that hold them."""
    trained: bool
    routed: bool
    """Whether they belong to an MoE expert."""
    split: bool
    """Whether tensor or expert parallelism splits them."""


def count_by_class(module: PreTrainedModel, layout: ParallelConfig) -> Counter[ParameterClass]:
    """Count the model's parameters (elements, not tensors) in each class."""
    totals = Counter[ParameterClass]()
    for x in find_placements(module, layout).values():
        kind = ParameterClass(x.layer, x.stages, x.trained, x.routed, x.cut is not None)
        totals[kind] += x.shape.numel()
    return totals


def count_on_stage(
    kinds: Mapping[ParameterClass, int], layout: ParallelConfig, stage: int
) -> dict[ParameterClass, float]:
    """Count the parameters that one rank of a pipeline stage computes with, before FSDP2 shards."""
    return {
        kind: count / ((layout.expert if kind.routed else layout.tensor) if kind.split else 1)
        for kind, count in kinds.items()
        if stage in kind.stages
    }


def count_by_layer(
    counts: Mapping[ParameterClass, float], trained: bool = False
) -> Counter[int | None]:
    """Sum the counts, or only the `trained` ones, per layer. The key None is for all the rest."""
    totals = Counter[int | None]()
    for kind, count in counts.items():
        totals[kind.layer] += int(count) * (kind.trained or not trained)
    return totals


def gathered_bytes(counts: Mapping[ParameterClass, float], size: int) -> int:
    """Return the peak bytes of all-gathered weights and their gradients during one pass.

    `size` is the bytes per value of the compute dtype.
    """
    total, trained = count_by_layer(counts), count_by_layer(counts, trained=True)
    layer = max((key for key in total if key is not None), key=total.__getitem__, default=-1)
    outside_layers = 4 * total[None] + 4 * trained[None]
    # Two layers are gathered at once, because FSDP2 prefetches the next one.
    return outside_layers + 2 * size * total[layer] + (size + 4) * trained[layer]
