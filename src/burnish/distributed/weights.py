"""Access to a model's weights by name, whether they are plain tensors or sharded DTensors."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import PreTrainedModel

from burnish.distributed.collectives import ParallelAxis, chunk
from burnish.distributed.parallel_dims import ParallelDims, get_device_mesh
from burnish.distributed.placement import ParameterPlacement


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard as a plain, detached tensor that shares its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def fill(tensor: Tensor, saved: Any) -> None:
    """Copy `saved`, a full tensor or a safetensors slice, into `tensor` or its local shard."""
    shape = saved.shape if isinstance(saved, Tensor) else saved.get_shape()
    if list(shape) != list(tensor.shape):
        raise ValueError(f"a weight has the shape {list(shape)}, not {list(tensor.shape)}")
    if not isinstance(tensor, DTensor):
        tensor.copy_(saved[...])
    elif local(tensor).numel():
        local(tensor).copy_(saved[_local_index(tensor)])


def _local_index(tensor: DTensor) -> tuple[slice, ...]:
    """Return the slices that select this rank's shard from the full tensor."""
    mesh, spans = tensor.device_mesh, [range(length) for length in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        span = spans[dim := placement.dim]  # type: ignore[attr-defined]
        spans[dim] = span[chunk(len(span), mesh.size(axis), mesh.get_local_rank(axis))]
    return tuple(slice(span.start, span.stop) for span in spans)


class ModelWeights:
    """The weights of an unsharded model. Subclasses provide the same interface over shards.

    With `trained=True`, a method covers only the trainable weights.
    """

    def __init__(self, module: PreTrainedModel) -> None:
        self.module = module
        self._bytes_received = 0.0
        named = dict(module.named_parameters(remove_duplicate=False))
        self.constants = {n: x for n, x in module.state_dict().items() if n not in named}
        """The persistent buffers, such as a router's bias. Every rank has all of them."""

    def pop_bytes_received(self) -> int:
        """Return and reset the bytes of weights and gradients received from other stages."""
        count, self._bytes_received = self._bytes_received, 0.0
        return round(count)

    def shapes(self, trained: bool = False) -> dict[str, torch.Size]:
        """Return the full shape of every weight in the model."""
        return {name: weight.shape for name, weight in self._local_parameters(trained).items()}

    def gathered(self, trained: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield each full weight with its name, one at a time. All ranks must iterate together."""
        return iter(self._local_parameters(trained).items())

    def local_weights(self, trained: bool = False) -> dict[str, Tensor]:
        """Return this rank's weights by name. A sharded weight is a DTensor of its full shape."""
        return {
            name: self.wrap_shard(name, x) for name, x in self._local_parameters(trained).items()
        }

    def overwriting(self) -> AbstractContextManager[dict[str, Tensor]]:
        """Return a context that gives this rank's trainable weights, for the caller to overwrite.

        The model has the new values once the context exits.
        """
        return nullcontext(self.local_weights(trained=True))

    def wrap_shard(self, name: str, tensor: Tensor) -> Tensor:
        """Wrap this rank's shard `tensor` so that it has the full shape of the weight `name`.

        `tensor` holds the weight or its optimizer state, and the result shares its memory. The
        result is a DTensor if the model is sharded, and a plain tensor otherwise.
        """
        return tensor.detach()

    def finish_gradients(self) -> Tensor:
        """Finish reducing gradients after an update's last backward pass. Returns their norm."""
        return _norm([weight.grad for weight in self._local_parameters(True).values()])

    def _local_parameters(self, trained: bool) -> dict[str, nn.Parameter]:
        return {n: p for n, p in self.module.named_parameters() if p.requires_grad or not trained}


class ShardedWeights(ModelWeights):
    """The weights of a model that FSDP2, tensor, expert or pipeline parallelism has sharded."""

    def __init__(
        self, module: PreTrainedModel, placements: dict[str, ParameterPlacement], dims: ParallelDims
    ) -> None:
        super().__init__(module)
        self._placements, self._dims = placements, dims

    def shapes(self, trained: bool = False) -> dict[str, torch.Size]:
        return {name: p.shape for name, p in self._placements.items() if p.trained or not trained}

    def gathered(self, trained: bool = False) -> Iterator[tuple[str, Tensor]]:
        held, stages, device = self._local_parameters(trained), self._dims.stages, self._dims.device
        for name, shape in self.shapes(trained).items():
            source = self._placements[name].stages[0]
            if source == stages.index:
                weight = self._gather_weight(name, held[name]).contiguous()
                assert weight.shape == shape, f"only a part of {name} was gathered"
            else:
                weight = torch.empty(shape, dtype=self._placements[name].dtype, device=device)
            if stages.size > 1:
                dist.broadcast(weight, group=stages.group, group_src=source)
                self._bytes_received += weight.nbytes * (source != stages.index)
            yield name, weight

    def wrap_shard(self, name: str, tensor: Tensor) -> Tensor:
        if self._placements[name].split_dim is None or not isinstance(tensor, DTensor):
            return tensor.detach()
        return self._as_dtensor(name, local(tensor), tensor.device.type)

    def finish_gradients(self) -> Tensor:
        """Sum gradients over each weight's replicas, and return the global gradient norm.

        FSDP2 has already averaged each gradient over the ranks that it shards the weight across.
        """
        dims, counted = self._dims, []
        for name, weight in self._local_parameters(True).items():
            # A weight that this stage does not use has no gradient.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            placement, grad = self._placements[name], local(weight.grad)
            if placement.is_expert:
                grad *= dims.expert_shards.size / dims.shards.size
            replica_axes = self._replica_axes(placement)
            # This is the traffic of a ring all-reduce.
            self._bytes_received += 2 * grad.nbytes * (1 - 1 / len(placement.stages))
            for axis in replica_axes:
                dist.all_reduce(grad, group=axis.group)
            if not any(axis.index for axis in replica_axes):
                counted.append(grad)
        return dims.world.sum(_norm(counted).square().cpu()).sqrt()

    def _gather_weight(self, name: str, held: Tensor) -> Tensor:
        """Gather one full weight. All ranks of its pipeline stage must call this."""
        weight = self.wrap_shard(name, held.detach().to(self._dims.device))
        if not isinstance(weight, DTensor):
            return weight
        # Gather one mesh axis at a time. `full_tensor` alone does the same, but prints a warning.
        return weight.redistribute(placements=[*weight.placements[:-1], Replicate()]).full_tensor()

    def _as_dtensor(self, name: str, shard: Tensor, device_type: str) -> Tensor:
        """Wrap a plain local shard as a DTensor with the full shape of weight `name`."""
        placement = self._placements[name]
        split = [] if placement.split_dim is None else [Shard(placement.split_dim)]
        sharding = [*split, Shard(0)]
        mesh = get_device_mesh(device_type, *placement.axes(self._dims)[-len(sharding) :])
        stride = torch.empty(placement.shape, device="meta").stride()
        return DTensor.from_local(shard, mesh, sharding, shape=placement.shape, stride=stride)

    def _replica_axes(self, placement: ParameterPlacement) -> list[ParallelAxis]:
        """Return the axes along which a weight is replicated."""
        dims, holders = self._dims, len(placement.stages)
        axes = [dims.replicas]
        if holders > 1:
            axes.append(dims.ends if holders == 2 else dims.stages)
        if placement.split_dim is None:
            axes.append(placement.axes(dims)[0])
        return [axis for axis in axes if axis.size > 1]


def _norm(tensors: Sequence[Tensor | None]) -> Tensor:
    """Compute the L2 norm of all `tensors` together.

    Rows are reduced first, because one float32 sum over a whole embedding loses the small terms.
    """
    rows = [torch.linalg.vector_norm(x, dim=-1).flatten() for x in tensors if x is not None]
    return torch.linalg.vector_norm(torch.cat(rows or [torch.zeros(1)]), dtype=torch.float64)
