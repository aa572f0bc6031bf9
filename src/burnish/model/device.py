"""Choosing the device and the compute dtype, and measuring the device's memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from burnish.errors import UserError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def choose_device(name: str) -> torch.device:
    """Resolve `run.device`. PyTorch calls ROCm devices `cuda` too, so one path serves both."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise UserError(
            f"`run.device` is {name}, but torch {torch.__version__} sees {gpus} GPUs. "
            "Use run.device=auto, or install the build of torch for your GPU."
        )
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve `model.dtype`.

    `auto` is bfloat16 if the GPU supports it, float16 on an older GPU with tensor cores, and
    float32 on any other GPU or on a CPU.
    """
    if device.type == "cpu":
        return torch.float32 if name == "auto" else getattr(torch, name)
    with torch.cuda.device(device):
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bfloat16" and not has_bfloat16:
        raise UserError(
            "`model.dtype` is bfloat16, but this GPU does not support it. Use model.dtype=auto."
        )
    if name != "auto":
        return getattr(torch, name)
    if has_bfloat16:
        return torch.bfloat16
    return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32


def current_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of matmuls on `device` under the current autocast state."""
    cast = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if cast else torch.float32


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Return a context that makes `device` the current CUDA device.

    Triton kernels and CUDA graphs run on the current device, wherever their tensors are.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def int64_tensor(values: Sequence[Any]) -> Tensor:
    """Return `values` as a CPU tensor. Going through NumPy is faster than `torch.tensor`."""
    return torch.from_numpy(np.array(values, np.int64))


def copy_to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device`, through pinned memory so as not to wait for queued work."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def release_memory(device: torch.device) -> None:
    """Return the CUDA allocator's cached, unused blocks to the driver.

    Call it between sampling and training, since neither can reuse the blocks that the other left.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()


def available_memory(device: torch.device) -> int:
    """Return the memory that this process can plan to use on `device`, in bytes.

    On a GPU, that is the free memory plus what we have reserved. On a CPU it is the total memory or
    the cgroup's limit, because sizes derived from it must be the same after a resume.
    """
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    limits = [Path(file).read_text().strip() for file in _CGROUP_LIMITS if Path(file).exists()]
    return min([psutil.virtual_memory().total, *(int(n) for n in limits if n.isdigit())])


def describe(device: torch.device) -> str:
    """Return the device's name for log messages."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({'ROCm' if torch.version.hip else 'CUDA'})"
    threads = torch.get_num_threads()
    return f"the CPU ({threads} thread{'s' * (threads > 1)})"
