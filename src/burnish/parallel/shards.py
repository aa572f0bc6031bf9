"""Tensors that may be sharded. FSDP2 cuts each along its first dimension, as `torch.chunk` does."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor


def own_rows(rows: int, mesh: DeviceMesh) -> slice:
    """Those that this rank holds, which may be none."""
    each = -(-rows // mesh.size(mesh.ndim - 1))
    start = min(rows, each * mesh.get_local_rank(mesh.ndim - 1))
    return slice(start, min(rows, start + each))


def local(tensor: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of it. If it is sharded, every rank must ask."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]


@torch.no_grad()
def fill(tensor: Tensor, saved: Any) -> None:
    """Overwrite it from `saved`: the whole value, as a tensor or a safetensors slice."""
    shape = saved.shape if isinstance(saved, Tensor) else saved.get_shape()
    if list(shape) != list(tensor.shape):
        raise ValueError(f"a weight has the shape {list(shape)}, not {list(tensor.shape)}")
    if not isinstance(tensor, DTensor):
        tensor.copy_(saved[...])
    elif local(tensor).numel():
        local(tensor).copy_(saved[own_rows(len(tensor), tensor.device_mesh)])
