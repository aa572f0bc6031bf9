"""Megatron's weights and optimizer state under their `transformers` names, and CPU offloading.

A rank's *piece* of a weight is its tensor- or expert-parallel slice. Its *shard* is the rows of
that piece that it would store under FSDP2. Checkpoints hold shards, so both backends can read them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from burnish.backends.megatron.weight_mapping import MappedParameter
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.placement import ParameterPlacement
from burnish.distributed.weights import ShardedWeights, local
from burnish.model.device import release_memory


class ParameterSlices(NamedTuple):
    """A rank's contiguous slices of flattened parameters, or of their optimizer state."""

    tensors: Mapping[Tensor, Tensor]
    """Maps each parameter to this rank's slice of it. A parameter with no slice here is absent."""
    starts: Mapping[Tensor, int] | None = None
    """Each slice's offset in its flattened parameter. None without the distributed optimizer."""

    def view(self, parameter: Tensor) -> tuple[Tensor, slice]:
        """Return a flat view of a parameter's slice, and its place in the flattened parameter."""
        values = self.tensors[parameter].detach().view(-1)
        start = self.starts[parameter] if self.starts else 0
        return values, slice(start, start + len(values))


class MegatronWeights(ShardedWeights):
    """Reads and writes Megatron's parameters under their `transformers` names and shapes."""

    def __init__(
        self,
        skeleton: PreTrainedModel,
        placements: dict[str, ParameterPlacement],
        dims: ParallelDims,
        mapping: Mapping[str, Sequence[MappedParameter]],
        masters: ParameterSlices | None,
    ) -> None:
        """`masters` are the optimizer's float32 weights, or None if it keeps no separate copy."""
        super().__init__(skeleton, placements, dims)
        self._mapping = {name: mapping[name] for name in placements if name in mapping}
        parameters = (mapped.parameter for locations in mapping.values() for mapped in locations)
        self._model_slices = ParameterSlices({parameter: parameter for parameter in parameters})
        self._masters = masters or self._model_slices
        self.offloader = CpuOffloader()

    def enable_offload(self) -> None:
        """Keep the weights in host memory from now on, except while they are in use."""
        tensors = (*self._model_slices.tensors.values(), *self._masters.tensors.values())
        self.offloader = CpuOffloader(tensors)

    def gathered(self, trained: bool = False) -> Iterator[tuple[str, Tensor]]:
        with self.offloader.using():
            yield from super().gathered(trained)

    def local_weights(self, trained: bool = False) -> dict[str, Tensor]:
        with self.offloader.using():
            return self.read_shards(self._masters)

    @contextmanager
    def overwriting(self) -> Iterator[dict[str, Tensor]]:
        yield (shards := self.empty_shards())
        self.assign(shards)

    def assign(self, shards: Mapping[str, Tensor]) -> None:
        """Overwrite the parameters and master weights with `shards`. All ranks must call this."""
        with self.offloader.using(changing=True):
            self.write_shards(shards, self._model_slices, self._masters)

    def count_gradient_traffic(self) -> None:
        """Count the bytes of one update's all-reduce of tied gradients between the end stages."""
        tied = (name for name in self._mapping if len(self._placements[name].stages) > 1)
        self._bytes_received += sum(4 * self._mapping[name][0].parameter.numel() for name in tied)

    def read_shards(self, slices: ParameterSlices) -> dict[str, Tensor]:
        """Convert Megatron's `slices` to checkpoint shards on the CPU. All ranks must call this."""
        found = self.empty_shards()
        for name, shard in found.items():
            piece = self._read_piece(name, slices)
            local(shard).copy_(self._placements[name].local_shard(self._dims, piece))
        return found

    def empty_shards(self) -> dict[str, Tensor]:
        """Allocate a zeroed host DTensor for this rank's shard of each weight."""
        found = {}
        for name in self._mapping:
            placement, dims = self._placements[name], self._dims
            shape = placement.local_shard(dims, placement.local_piece(dims)).shape
            found[name] = self._as_dtensor(name, torch.zeros(shape), "cpu")
        return found

    def write_shards(self, shards: Mapping[str, Tensor], *targets: ParameterSlices) -> None:
        """Write checkpoint `shards` into Megatron's `targets`. The inverse of `read_shards`."""
        for name, locations in self._mapping.items():
            placement, dims = self._placements[name], self._dims
            rows, shard = len(placement.local_piece(dims)), local(shards[name]).to(dims.device)
            piece = placement.axes(dims)[1].gather_chunks(shard, 0, rows)
            for mapped, values in zip(locations, piece.chunk(len(locations)), strict=True):
                for slices in (x for x in targets if mapped.parameter in x.tensors):
                    expanded = self._expand(mapped.parameter, slices)
                    mapped.view(expanded).copy_(values.reshape(mapped.view(expanded).shape))
                    held, place = slices.view(mapped.parameter)
                    held.copy_(expanded[place])

    def _gather_weight(self, name: str, held: Tensor) -> Tensor:
        piece, placement = self._read_piece(name, self._masters), self._placements[name]
        if (dim := placement.split_dim) is None:
            return piece
        return placement.axes(self._dims)[0].gather_chunks(piece, dim, placement.shape[dim])

    def _read_piece(self, name: str, slices: ParameterSlices) -> Tensor:
        """Assemble this rank's tensor- or expert-parallel slice of a weight, as a float32 copy."""
        placement, dims = self._placements[name], self._dims
        views = [x.view(self._expand(x.parameter, slices)).flatten() for x in self._mapping[name]]
        piece = torch.cat(views).view(placement.local_piece(dims).shape)
        if slices.starts is not None and (axis := placement.axes(dims)[1]).size > 1:
            # One rank has each value, and the others have 0. An integer sum preserves even -0.0.
            dist.all_reduce(piece.view(torch.int32), group=axis.group)
        return piece

    def _expand(self, parameter: Tensor, slices: ParameterSlices) -> Tensor:
        """Expand a parameter's slice to its full length, with zeros outside the slice."""
        expanded = torch.zeros(parameter.numel(), device=self._dims.device)
        if parameter in slices.tensors:
            held, place = slices.view(parameter)
            expanded[place] = held
        return expanded


class CpuOffloader:
    """Keeps tensors in host memory while they are not in use.

    It resizes their storage to zero and refills it later, so Megatron's views into a buffer stay
    valid.
    """

    def __init__(self, tensors: Iterable[Tensor] = (), keep_values: bool = True) -> None:
        """Offload `tensors` now. Without `keep_values`, their contents are discarded."""
        found = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}
        self._storages = [(storage, storage.nbytes()) for storage in found.values()]
        self._copies = [
            torch.empty(size, dtype=torch.uint8, pin_memory=x.device.type == "cuda")
            for x, size in (self._storages if keep_values else ())
        ]
        self._users = 0
        self._offload(changed=True)

    @contextmanager
    def using(self, changing: bool = False) -> Iterator[None]:
        """Keep the tensors on the device inside this context.

        With `changing`, they are copied back to host memory on exit. Otherwise any changes are
        lost. A nested call does nothing, so the outermost call must set `changing`.
        """
        if not self._users:
            for storage, size in self._storages:
                storage.resize_(size)
            for (storage, _), copy in zip(self._storages, self._copies, strict=False):
                storage.copy_(copy.untyped_storage())
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._offload(changing)

    def _offload(self, changed: bool) -> None:
        if changed:
            for (storage, _), copy in zip(self._storages, self._copies, strict=False):
                copy.untyped_storage().copy_(storage)
        for storage, _ in self._storages:
            storage.resize_(0)
        if self._storages:
            release_memory(self._storages[0][0].device)
