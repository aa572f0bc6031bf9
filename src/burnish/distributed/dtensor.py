"""Helpers that accept both a plain tensor and a sharded DTensor."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from burnish.distributed.collectives import chunk


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard as a plain, detached tensor that shares its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Gather the full tensor. For a DTensor, every rank that holds a shard must call this."""
    if not isinstance(tensor, DTensor):
        return tensor
    # Gather one mesh axis at a time. `full_tensor` alone does the same, but prints a warning.
    return tensor.redistribute(placements=[*tensor.placements[:-1], Replicate()]).full_tensor()


@torch.no_grad()
def fill(tensor: Tensor, saved: Any) -> None:
    """Overwrite `tensor` with its share of `saved`, a full tensor or a safetensors slice."""
    shape = saved.shape if isinstance(saved, Tensor) else saved.get_shape()
    if list(shape) != list(tensor.shape):
        raise ValueError(f"a weight has the shape {list(shape)}, not {list(tensor.shape)}")
    if not isinstance(tensor, DTensor):
        tensor.copy_(saved[...])
    elif local(tensor).numel():
        local(tensor).copy_(saved[_local_index(tensor)])


def _local_index(tensor: DTensor) -> tuple[slice, ...]:
    """Return the index of this rank's shard within the full tensor."""
    mesh, spans = tensor.device_mesh, [range(length) for length in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        span = spans[dim := placement.dim]  # type: ignore[attr-defined]
        spans[dim] = span[chunk(len(span), mesh.size(axis), mesh.get_local_rank(axis))]
    return tuple(slice(span.start, span.stop) for span in spans)
