"""Tensors that may be DTensors, of which a rank holds a block."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from burnish.distributed.collectives import chunk


def local(tensor: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of it. If it is sharded, every rank that has a part must ask."""
    if not isinstance(tensor, DTensor):
        return tensor
    # One axis at a time. Asked for both at once, DTensor does the same and warns of it.
    return tensor.redistribute(placements=[*tensor.placements[:-1], Replicate()]).full_tensor()


@torch.no_grad()
def fill(tensor: Tensor, saved: Any) -> None:
    """Overwrite it from `saved`: the whole value, as a tensor or a safetensors slice."""
    shape = saved.shape if isinstance(saved, Tensor) else saved.get_shape()
    if list(shape) != list(tensor.shape):
        raise ValueError(f"a weight has the shape {list(shape)}, not {list(tensor.shape)}")
    if not isinstance(tensor, DTensor):
        tensor.copy_(saved[...])
    elif local(tensor).numel():
        local(tensor).copy_(saved[_block(tensor)])


def _block(tensor: DTensor) -> tuple[slice, ...]:
    mesh, spans = tensor.device_mesh, [range(length) for length in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        span = spans[dim := placement.dim]  # type: ignore[attr-defined]
        spans[dim] = span[chunk(len(span), mesh.size(axis), mesh.get_local_rank(axis))]
    return tuple(slice(span.start, span.stop) for span in spans)
