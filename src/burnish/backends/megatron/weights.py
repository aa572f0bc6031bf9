"""Megatron's weights, and what is laid out like them, under the names of `transformers`.

A rank's *piece* of a weight is what it computes with. Its *part* is the rows of that piece that the
default backend would leave with it, and is what goes to a checkpoint. So both read the same files.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from burnish.backends.megatron.offload import CpuOffloader
from burnish.backends.megatron.weight_mapping import MappedParameter
from burnish.distributed.collectives import ParallelAxis, padded
from burnish.distributed.dtensor import local
from burnish.distributed.parallel_dims import ParallelDims, mesh_of
from burnish.distributed.placement import ParameterPlacement
from burnish.distributed.weights import ShardedWeights, axes_of


class ParameterSlice(NamedTuple):
    """What a rank has of a tensor that is laid out like a parameter."""

    values: Tensor
    """Flat."""
    start: int = 0


class ParameterSlices(NamedTuple):
    of: Mapping[Tensor, ParameterSlice]
    """By parameter."""
    distributed: bool = False
    """Whether data-parallel ranks share them out, so that a rank has some of a few."""


def whole_spans(parameters: Sequence[Tensor]) -> ParameterSlices:
    return ParameterSlices(
        {parameter: ParameterSlice(parameter.detach().view(-1)) for parameter in parameters}
    )


class MegatronWeights(ShardedWeights):
    def __init__(
        self,
        skeleton: PreTrainedModel,
        places: Mapping[str, ParameterPlacement],
        grid: ParallelDims,
        slots: Mapping[str, Sequence[MappedParameter]],
        masters: ParameterSlices | None,
    ) -> None:
        """`masters` are the optimizer's float32 values, if the parameters are of another type."""
        super().__init__(skeleton, places, grid)
        self._slots = {name: slots[name] for name in places if name in slots}
        self._computed = whole_spans([slot.parameter for some in slots.values() for slot in some])
        self._masters = masters or self._computed
        self.shelf = CpuOffloader()

    def put_away(self) -> None:
        """From now on, they are on the device only while they are used."""
        spans = (*self._computed.of.values(), *self._masters.of.values())
        self.shelf = CpuOffloader(span.values for span in spans)

    def gathered(self, trained: bool = False) -> Iterator[tuple[str, Tensor]]:
        with self.shelf.using():
            yield from super().gathered(trained)

    def own(self, trained: bool = False) -> dict[str, Tensor]:
        with self.shelf.using():
            return self.parts(self._masters)

    @contextmanager
    def overwriting(self) -> Iterator[dict[str, Tensor]]:
        yield (parts := self.blank_parts())
        self.assign({name: local(part) for name, part in parts.items()})

    def assign(self, parts: Mapping[str, Tensor]) -> None:
        """All ranks call this."""
        with self.shelf.using(changing=True):
            self.write(parts, self._computed, self._masters)

    def count_gradients(self) -> None:
        """Of an update: those that the two ends of a pipeline add up."""
        tied = (name for name in self._slots if len(self._places[name].stages) > 1)
        self._crossed += sum(4 * self._slots[name][0].parameter.numel() for name in tied)

    def parts(self, spans: ParameterSlices) -> dict[str, Tensor]:
        """Copies in host memory, each `placed`. All ranks call this."""
        found = self.blank_parts()
        for name, part in found.items():
            piece = self._piece(name, spans)
            local(part).copy_(piece[self._axes(name)[1].chunk(len(piece))])
        return found

    def blank_parts(self) -> dict[str, Tensor]:
        found = {}
        for name in self._slots:
            piece = self._blank_piece(name)
            shape = piece[self._axes(name)[1].chunk(len(piece))].shape
            found[name] = self.placed(name, torch.zeros(shape))
        return found

    def write(self, parts: Mapping[str, Tensor], *targets: ParameterSlices) -> None:
        """The inverse of `parts`, one weight at a time."""
        for name, slots in self._slots.items():
            rows = len(self._blank_piece(name))
            piece = _joined(parts[name].to(self._grid.device), self._axes(name)[1], 0, rows)
            for slot, values in zip(slots, piece.chunk(len(slots)), strict=True):
                for span in filter(None, (spans.of.get(slot.parameter) for spans in targets)):
                    spread = self._spread(slot, span)
                    slot.view(spread).copy_(values.reshape(slot.view(spread).shape))
                    span.values.copy_(spread[span.start : span.start + len(span.values)])

    def placed(self, name: str, tensor: Tensor) -> Tensor:
        place, axes = self._places[name], self._axes(name)
        placements = [Shard(0)] if place.cut is None else [Shard(place.cut), Shard(0)]
        mesh = mesh_of("cpu", *axes[-len(placements) :])
        stride = torch.empty(place.shape, device="meta").stride()
        return DTensor.from_local(tensor, mesh, placements, shape=place.shape, stride=stride)

    def _whole(self, name: str, held: Tensor) -> Tensor:
        piece, place = self._piece(name, self._masters), self._places[name]
        if place.cut is None:
            return piece
        return _joined(piece, self._axes(name)[0], place.cut, place.shape[place.cut])

    def _piece(self, name: str, spans: ParameterSlices) -> Tensor:
        """In float32, and in memory of its own."""
        slots, shards = self._slots[name], self._axes(name)[1]
        views = [slot.view(self._spread(slot, spans.of.get(slot.parameter))) for slot in slots]
        piece = torch.cat([view.flatten() for view in views]).view(self._blank_piece(name).shape)
        if spans.distributed and shards.size > 1:
            # One rank has each value and the others 0. As whole numbers, even -0.0 stays itself.
            dist.all_reduce(piece.view(torch.int32), group=shards.group)
        return piece

    def _spread(self, slot: MappedParameter, span: ParameterSlice | None) -> Tensor:
        """As long as the parameter, with 0 where the span has nothing."""
        values = torch.zeros(slot.parameter.numel(), device=self._grid.device)
        if span:
            values[span.start : span.start + len(span.values)] = span.values
        return values

    def _blank_piece(self, name: str) -> Tensor:
        place = self._places[name]
        return place.piece(torch.empty(place.shape, device="meta"), self._axes(name)[0])

    def _axes(self, name: str) -> tuple[ParallelAxis, ParallelAxis]:
        return axes_of(self._places[name], self._grid)


def _joined(own: Tensor, axis: ParallelAxis, dim: int, length: int) -> Tensor:
    """From each rank's chunk, of which the last may be short."""
    return axis.gather(padded(own, dim, -(-length // axis.size)), dim).narrow(dim, 0, length)
