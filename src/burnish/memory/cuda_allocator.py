"""Turns on the expandable segments of PyTorch's CUDA allocator, where they are compatible.

They keep memory from fragmenting when tensor sizes change in every pass, as micro-batches' do. The
setting is made in this process and not in the environment, so an engine does not inherit it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""The environment variables that configure the allocator, in the order that torch checks them."""
_ON, _OFF = "expandable_segments:True", "expandable_segments:False"
_own_settings = ""


def enable_expandable_segments(device: torch.device) -> None:
    """Use expandable segments from now on, unless the user has configured the allocator.

    Call this before any model is loaded. ROCm is left alone, as only its newest versions have them.
    """
    global _own_settings
    if device.type != "cuda" or torch.version.hip or _user_settings():
        return
    try:
        torch._C._accelerator_setAllocatorSettings(_ON)
        torch.empty(1, device=device)
        _own_settings = _ON
    except RuntimeError:  # Some virtual GPUs lack the driver calls for expandable segments.
        torch._C._accelerator_setAllocatorSettings(_OFF)


@contextmanager
def shareable_allocations() -> Iterator[None]:
    """Within this block, allocate memory that another process can open through CUDA IPC.

    This turns expandable segments off. Opening one from another process requires ptrace permission
    on its owner, which a child process or a container usually lacks.
    """
    settings = _user_settings() or _own_settings
    if _ON not in settings.replace(" ", ""):
        yield
        return
    # Repeat all settings, because torch resets the options that a new string leaves out. If an
    # option appears twice, its last value wins.
    torch._C._accelerator_setAllocatorSettings(f"{settings},{_OFF}")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def _user_settings() -> str:
    return next(filter(None, map(os.environ.get, _VARIABLES)), "")
