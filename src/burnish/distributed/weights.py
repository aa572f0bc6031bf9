"""A model's weights as wholes, wherever their parts are."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.dtensor import local, whole
from burnish.distributed.parallel_dims import ParallelDims, mesh_of
from burnish.distributed.placement import ParameterPlacement


class ModelWeights:
    """Of a module that is whole."""

    def __init__(self, module: PreTrainedModel) -> None:
        self.module = module
        self._crossed = 0.0
        named = dict(module.named_parameters(remove_duplicate=False))
        self.constants = {n: x for n, x in module.state_dict().items() if n not in named}
        """The buffers that its files hold, such as a router's bias. Every rank has them all."""

    def take_count(self) -> int:
        """Bytes of weights and gradients that came from other stages since this was last called."""
        count, self._crossed = self._crossed, 0.0
        return round(count)

    def shapes(self, trained: bool = False) -> dict[str, torch.Size]:
        """Of all the model's weights, or of those that are `trained`."""
        return {name: weight.shape for name, weight in self._held(trained).items()}

    def gathered(self, trained: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The same, one whole weight at a time. All ranks must go through this together."""
        return iter(self._held(trained).items())

    def own(self, trained: bool = False) -> dict[str, Tensor]:
        """Those that this rank has a part of, each `placed`."""
        return {name: self.placed(name, x) for name, x in self._held(trained).items()}

    def overwriting(self) -> AbstractContextManager[dict[str, Tensor]]:
        """Tensors like the trained ones of `own`. What is written to them holds once this ends."""
        return nullcontext(self.own(trained=True))

    def placed(self, name: str, tensor: Tensor) -> Tensor:
        """A weight, or a tensor laid out like it, with its whole shape and in the same memory."""
        return tensor.detach()

    def finish_gradients(self) -> Tensor:
        """After an update's last pass. Gives the whole gradient's norm."""
        return _norm([weight.grad for weight in self._held(True).values()])

    def _held(self, trained: bool) -> dict[str, nn.Parameter]:
        return {n: p for n, p in self.module.named_parameters() if p.requires_grad or not trained}


class ShardedWeights(ModelWeights):
    def __init__(
        self, module: PreTrainedModel, places: Mapping[str, ParameterPlacement], grid: ParallelDims
    ) -> None:
        super().__init__(module)
        self._places, self._grid = places, grid

    def shapes(self, trained: bool = False) -> dict[str, torch.Size]:
        return {name: p.shape for name, p in self._places.items() if p.trained or not trained}

    def gathered(self, trained: bool = False) -> Iterator[tuple[str, Tensor]]:
        held, stages, device = self._held(trained), self._grid.stages, self._grid.device
        for name, shape in self.shapes(trained).items():
            source = self._places[name].stages[0]
            if source == stages.index:
                weight = self._whole(name, held[name]).contiguous()
                assert weight.shape == shape, f"only a part of {name} was gathered"
            else:
                weight = torch.empty(shape, device=device)
            if stages.size > 1:
                dist.broadcast(weight, group=stages.group, group_src=source)
                self._crossed += weight.nbytes * (source != stages.index)
            yield name, weight

    def placed(self, name: str, tensor: Tensor) -> Tensor:
        place = self._places[name]
        if place.cut is None or not isinstance(tensor, DTensor):
            return tensor.detach()
        mesh = mesh_of(tensor.device.type, *axes_of(place, self._grid))
        stride = torch.empty(place.shape, device="meta").stride()
        placements = (Shard(place.cut), Shard(0))
        return DTensor.from_local(local(tensor), mesh, placements, shape=place.shape, stride=stride)

    def finish_gradients(self) -> Tensor:
        """FSDP2 has averaged each piece's over its shards. This adds up those of its copies."""
        grid, counted = self._grid, []
        for name, weight in self._held(True).items():
            if weight.grad is None:  # this stage does not use it
                weight.grad = torch.zeros_like(weight)
            place, grad = self._places[name], local(weight.grad)
            if place.routed:
                grad *= grid.expert_shards.size / grid.shards.size
            copies = [axis for axis in self._copies(place) if axis.size > 1]
            self._crossed += 2 * grad.nbytes * (1 - 1 / len(place.stages))  # of a ring all-reduce
            for axis in copies:
                dist.all_reduce(grad, group=axis.group)
            if not any(axis.index for axis in copies):
                counted.append(grad)
        return grid.world.sum(_norm(counted).square().cpu()).sqrt()

    def _whole(self, name: str, held: Tensor) -> Tensor:
        """All the ranks of its stage call this."""
        return whole(self.placed(name, held.detach().to(self._grid.device)))

    def _copies(self, place: ParameterPlacement) -> list[ParallelAxis]:
        grid, holders = self._grid, len(place.stages)
        stages = ParallelAxis() if holders == 1 else grid.ends if holders == 2 else grid.stages
        return [
            grid.copies,
            stages,
            axes_of(place, grid)[0] if place.cut is None else ParallelAxis(),
        ]


def axes_of(place: ParameterPlacement, grid: ParallelDims) -> tuple[ParallelAxis, ParallelAxis]:
    """Along which a weight is cut, and along which its pieces are sharded."""
    return (grid.expert, grid.expert_shards) if place.routed else (grid.tensor, grid.shards)


def _norm(tensors: Sequence[Tensor | None]) -> Tensor:
    """Row by row first: in one float32 sum over a whole embedding, the small terms are lost."""
    rows = [torch.linalg.vector_norm(x, dim=-1).flatten() for x in tensors if x is not None]
    return torch.linalg.vector_norm(torch.cat(rows or [torch.zeros(1)]), dtype=torch.float64)
