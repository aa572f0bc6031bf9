"""The hardware: which device, what to compute in, and how much memory there is."""

from pathlib import Path

import psutil
import torch

from burnish.errors import UserError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def choose_device(name: str) -> torch.device:
    """torch presents ROCm devices as `cuda`, so one path serves both."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise UserError(
            f"`run.device` is {name}, but torch {torch.__version__} sees {gpus} GPUs. "
            "Use run.device=auto, or install the build of torch for your GPU."
        )
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.bfloat16 if name == "bfloat16" else torch.float32
    with torch.cuda.device(device):
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bfloat16" and not native:
        raise UserError("`model.dtype` is bfloat16, which this GPU lacks. Use model.dtype=auto.")
    return torch.bfloat16 if native and name != "float32" else torch.float32


def total_memory(device: torch.device) -> int:
    """In bytes. Not what is free now: sizes derived from it must be the same after a resume."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [Path(file).read_text().strip() for file in _CGROUP_LIMITS if Path(file).exists()]
    return min([psutil.virtual_memory().total, *(int(n) for n in limits if n.isdigit())])


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({'ROCm' if torch.version.hip else 'CUDA'})"
    return f"the CPU ({torch.get_num_threads()} threads)"
