"""Counting a model's weights by how they are held, and what FSDP2 gathers of them for a pass."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.distributed.placement import find_places


class ParameterClass(NamedTuple):
    """Weights that are held alike."""

    layer: int | None
    stages: tuple[int, ...]
    trained: bool
    routed: bool
    cut: bool


def count_kinds(module: PreTrainedModel, layout: ParallelConfig) -> Counter[ParameterClass]:
    """How many values there are of each."""
    found = Counter[ParameterClass]()
    for x in find_places(module, layout).values():
        found[ParameterClass(x.layer, x.stages, x.trained, x.routed, x.cut is not None)] += (
            x.shape.numel()
        )
    return found


def pieces_on(
    kinds: Mapping[ParameterClass, int], layout: ParallelConfig, stage: int
) -> dict[ParameterClass, float]:
    """The values that a rank of this stage computes with."""
    return {
        kind: count / ((layout.expert if kind.routed else layout.tensor) if kind.cut else 1)
        for kind, count in kinds.items()
        if stage in kind.stages
    }


def by_layer(counts: Mapping[ParameterClass, float], trained: bool = False) -> Counter[int | None]:
    """What lies outside the layers is under None."""
    found = Counter[int | None]()
    for kind, count in counts.items():
        found[kind.layer] += int(count) * (kind.trained or not trained)
    return found


def gathered_bytes(pieces: Mapping[ParameterClass, float], size: int) -> int:
    """The most that a pass holds unsharded, with gradients, if it computes in `size` bytes."""
    every, trained = by_layer(pieces), by_layer(pieces, trained=True)
    layer = max((key for key in every if key is not None), key=every.__getitem__, default=-1)
    ends = 4 * every[None] + 4 * trained[None]
    return ends + 2 * size * every[layer] + (size + 4) * trained[layer]  # the next is fetched ahead
