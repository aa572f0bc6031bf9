"""Pipeline parallelism: running one stage's schedule."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from burnish.distributed.micro_batch import MicroBatch
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_schedule import Action, head_start, schedule
from burnish.distributed.pipeline_transfer import BoundaryCodec, Direction


@dataclass(frozen=True)
class Pipeline:
    grid: ParallelDims
    parts: Sequence[range]
    """The layers of each, on all stages."""
    forward: Callable[[MicroBatch, range, Tensor | None], Any]
    """From what enters some layers to what leaves them: hidden states, or at the end scores."""
    cross: Callable[[MicroBatch, int], BoundaryCodec]
    """At the boundary before a layer."""

    def run(self, micro_batches: Sequence[MicroBatch]) -> None:
        stages, virtual = self.grid.stages, self.grid.layout.virtual_stages
        learning = torch.is_grad_enabled()
        actions = schedule(stages.size, virtual, stages.index, len(micro_batches), learning)
        run = _Run(self, micro_batches, window=head_start(stages.size, virtual, 0) + 1)
        arrivals = map(run.expect, actions)
        # On gloo, what the next action needs arrives while this one computes. On a GPU, a receive
        # is a running kernel: if it waited for this action's result, a device sync would hang.
        posted = deque(islice(arrivals, int(self.grid.device.type == "cpu")))
        for action in actions:
            posted.extend(islice(arrivals, 1))
            arrival = posted.popleft()
            step = run.forward if action.way == "forward" else run.backward
            step(action, arrival() if arrival else None)
        for edge in self.grid.edges.leaving.values():
            edge.flush()


class _Run:
    def __init__(self, pipeline: Pipeline, batches: Sequence[MicroBatch], window: int) -> None:
        """A stage may be `window` messages ahead of its neighbour."""
        self._pipeline, self._batches, self._window = pipeline, batches, window
        self._crossings: dict[tuple[int, int], BoundaryCodec] = {}
        self._held: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}

    def expect(self, action: Action) -> Callable[[], Tensor] | None:
        way, part, number = action
        if (crossing := self._before(part + (way == "backward"), number)) is None:
            return None
        arrival = self._pipeline.grid.edges.arriving[way].expect(crossing.size(way))
        return lambda: crossing.decode(arrival(), way)

    def forward(self, action: Action, hidden: Tensor | None) -> None:
        _, part, number = action
        batch, learning = self._batches[number], torch.is_grad_enabled()
        if hidden is not None:
            hidden.requires_grad_(learning)
        output = self._pipeline.forward(batch, self._pipeline.parts[part], hidden)
        if crossing := self._before(part + 1, number):
            self._send(crossing, output, "forward")
        else:
            output = batch.finish(output)
        if learning:
            self._held[part, number] = hidden, output
        else:
            self._forget(part, number)

    def backward(self, action: Action, gradient: Tensor | None) -> None:
        _, part, number = action
        hidden, output = self._held.pop((part, number))
        if output.requires_grad:  # under LoRA, the first layers may have no adapter
            output.backward(gradient)
        if hidden is not None:
            assert hidden.grad is not None
            self._send(self._crossings[part, number], hidden.grad, "backward")
        self._forget(part, number)

    def _forget(self, part: int, number: int) -> None:
        for passed in (part, part + 1):
            self._crossings.pop((passed, number), None)

    def _before(self, part: int, number: int) -> BoundaryCodec | None:
        parts = self._pipeline.parts
        if 0 < part < len(parts) and (part, number) not in self._crossings:
            made = self._pipeline.cross(self._batches[number], parts[part].start)
            self._crossings[part, number] = made
        return self._crossings.get((part, number))

    def _send(self, crossing: BoundaryCodec, values: Tensor, way: Direction) -> None:
        edge = self._pipeline.grid.edges.leaving[way]
        edge.send(crossing.encode(values.detach(), way))
        edge.flush(but=self._window)
