"""Pipeline schedules: which layers each stage holds, and the order of its micro-batches.

The layers are split into chunks, and stage s holds chunks s, s + stages, and so on. With one chunk
per stage, the schedule is 1F1B. With more (`parallel.virtual_stages`), it is interleaved 1F1B
(Narayanan et al. 2021, section 2.2).
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

from burnish.config.scale import ParallelConfig
from burnish.distributed.pipeline_transfer import Direction


class PipelineAction(NamedTuple):
    """One step of a schedule: a micro-batch's forward or backward pass through one chunk."""

    direction: Direction
    chunk: int
    micro_batch: int


def partition_layers(layers: int, chunks: int) -> list[range]:
    """Split the layers into consecutive chunks of nearly equal size.

    Extra layers go to the middle chunks first, since the ends also hold the embedding and the head.
    """
    longer = [*range(1, chunks - 1), 0][: layers % chunks]
    sizes = (layers // chunks + (chunk in longer) for chunk in range(chunks))
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def stage_of_layers(layers: int, layout: ParallelConfig) -> list[int]:
    """Return the pipeline stage that holds each layer."""
    chunks = partition_layers(layers, layout.pipeline * layout.virtual_stages)
    return [number % layout.pipeline for number, chunk in enumerate(chunks) for _ in chunk]


def schedule(
    stages: int, virtual: int, stage: int, count: int, training: bool
) -> list[PipelineAction]:
    """Return the actions that `stage` runs for `count` micro-batches, in order.

    `virtual` is the number of chunks per stage. If it is above 1, `count` must be a multiple of
    `stages`. Without `training`, there are only forward passes.
    """
    turns = [
        (turn, number)
        for first in range(0, count, stages)
        for turn in range(virtual)
        for number in range(first, min(count, first + stages))
    ]
    forward = [PipelineAction("forward", turn * stages + stage, n) for turn, n in turns]
    if not training:
        return forward
    backward = [
        PipelineAction("backward", (virtual - 1 - turn) * stages + stage, n) for turn, n in turns
    ]
    warmup = min(len(turns), warmup_forwards(stages, virtual, stage))
    steady = (x for pair in zip(forward[warmup:], backward, strict=False) for x in pair)
    return [*forward[:warmup], *steady, *backward[len(turns) - warmup :]]


def warmup_forwards(stages: int, virtual: int, stage: int) -> int:
    """Return how many forward passes a stage runs before it alternates forward and backward.

    The stage holds the activations of one more micro-batch than this.
    """
    later_stages = stages - 1 - stage
    return later_stages if virtual == 1 else 2 * later_stages + (virtual - 1) * stages
