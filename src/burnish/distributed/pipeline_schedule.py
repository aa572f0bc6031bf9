"""The order in which a pipeline stage computes, sends and receives.

With one chunk of layers per stage, the schedule is 1F1B. With more (`parallel.virtual_stages`), it
is interleaved 1F1B (Narayanan et al. 2021, section 2.2).
"""

from collections import deque
from typing import NamedTuple

from burnish.distributed.pipeline_transfer import Direction


class Action(NamedTuple):
    """One step of a pipeline schedule: a micro-batch's forward or backward in one virtual stage."""

    direction: Direction
    chunk: int
    micro_batch: int

    def neighbor(self, distance: int) -> "Action":
        """Return the same micro-batch's next pass (`distance` 1) or previous pass (`distance` -1).

        The next pass takes this action's output, and the previous pass produces its input.
        """
        step = distance if self.direction == "forward" else -distance
        return self._replace(chunk=self.chunk + step)


class Tick(NamedTuple):
    """One time step of a stage's schedule: an optional pass, followed by communication.

    After `action`, the stage sends the output and receives inputs in one batch of P2P operations.
    """

    action: Action | None
    receives: list[Action]
    """The later passes whose inputs are received in this tick."""


def schedule(stages: int, virtual: int, stage: int, count: int, training: bool) -> list[Action]:
    """List the forward and backward passes of `stage` for `count` micro-batches, in 1F1B order.

    `virtual` is the number of virtual stages per rank. If it is above 1, `count` must be a multiple
    of `stages`. Without `training`, there are only forward passes.
    """
    turns = [
        (turn, number)
        for first in range(0, count, stages)
        for turn in range(virtual)
        for number in range(first, min(count, first + stages))
    ]
    forward = [Action("forward", turn * stages + stage, n) for turn, n in turns]
    if not training:
        return forward
    backward = [Action("backward", (virtual - 1 - turn) * stages + stage, n) for turn, n in turns]
    warmup = min(len(turns), warmup_forwards(stages, virtual, stage))
    steady = (x for pair in zip(forward[warmup:], backward, strict=False) for x in pair)
    return [*forward[:warmup], *steady, *backward[len(turns) - warmup :]]


def warmup_forwards(stages: int, virtual: int, stage: int) -> int:
    """Return how many forward passes a stage runs before it alternates forward and backward."""
    later_stages = stages - 1 - stage
    return later_stages if virtual == 1 else 2 * later_stages + (virtual - 1) * stages


def timetable(stages: int, virtual: int, stage: int, count: int, training: bool) -> list[Tick]:
    """Return a stage's `schedule` with its receives, in an order that cannot deadlock.

    NCCL runs a communicator's operations in order, and a send does not end until it is received. So
    this simulates all stages' schedules on one clock, and puts each receive in the same tick as its
    send. The earliest unfinished tick can then always finish. The clock only decides the order: the
    ranks do not synchronize at each tick.
    """
    queues = [deque(schedule(stages, virtual, n, count, training)) for n in range(stages)]
    chunks, arrived, ticks = range(stages * virtual), set[Action](), []

    def is_ready(action: Action) -> bool:
        return action in arrived or action.neighbor(-1).chunk not in chunks

    while any(queues):
        running = [queue.popleft() if queue and is_ready(queue[0]) else None for queue in queues]
        assert any(running), "the stages' schedules wait for each other"
        sent = [x for action in running if action and (x := action.neighbor(1)).chunk in chunks]
        arrived.update(sent)
        ticks.append(Tick(running[stage], [x for x in sent if x.chunk % stages == stage]))
    return [tick for tick in ticks if any(tick)]
