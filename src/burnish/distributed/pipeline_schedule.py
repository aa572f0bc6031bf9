"""Which layers a pipeline stage holds, and in what order it runs micro-batches.

The layers are cut into parts, and stage s holds parts s, s + stages, and so on. With one part each,
the order is 1F1B; with more, it is the interleaved one (Narayanan et al. 2021, section 2.2).
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

from burnish.config.scale import ParallelConfig
from burnish.distributed.pipeline_transfer import Direction


class Action(NamedTuple):
    way: Direction
    part: int
    micro_batch: int


def cut_layers(layers: int, parts: int) -> list[range]:
    """The two ends are the last to get an extra layer: they have the embedding and the head."""
    longer = [*range(1, parts - 1), 0][: layers % parts]
    sizes = (layers // parts + (part in longer) for part in range(parts))
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def stage_of_layers(layers: int, layout: ParallelConfig) -> list[int]:
    parts = cut_layers(layers, layout.pipeline * layout.virtual_stages)
    return [number % layout.pipeline for number, part in enumerate(parts) for _ in part]


def schedule(stages: int, virtual: int, stage: int, count: int, learning: bool) -> list[Action]:
    """For `count` micro-batches, which with `virtual` above 1 is a multiple of `stages`."""
    turns = [
        (turn, number)
        for first in range(0, count, stages)
        for turn in range(virtual)
        for number in range(first, min(count, first + stages))
    ]
    forward = [Action("forward", turn * stages + stage, n) for turn, n in turns]
    if not learning:
        return forward
    backward = [Action("backward", (virtual - 1 - turn) * stages + stage, n) for turn, n in turns]
    lead = min(len(turns), head_start(stages, virtual, stage))
    steady = (x for pair in zip(forward[lead:], backward, strict=False) for x in pair)
    return [*forward[:lead], *steady, *backward[len(turns) - lead :]]


def head_start(stages: int, virtual: int, stage: int) -> int:
    """Forward passes before they alternate with backward ones. A stage keeps one more than that."""
    later = stages - 1 - stage
    return later if virtual == 1 else 2 * later + (virtual - 1) * stages
