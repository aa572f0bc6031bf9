"""The environment variables that choose a process's GPUs, on CUDA and on ROCm.

ROCm reads HIP_VISIBLE_DEVICES, or else CUDA_VISIBLE_DEVICES, and vLLM requires the two to be equal.
Their indices count within the GPUs that ROCR_VISIBLE_DEVICES leaves, so that is never changed.
"""

import os
import runpy
from importlib.util import find_spec
from pathlib import Path

_CUDA, _HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def visible() -> str | None:
    """Return this process's visible GPUs, separated by commas, or None if it sees them all."""
    return next((os.environ[name] for name in _variables() if name in os.environ), None)


def environment_for_gpus(gpus: str) -> dict[str, str]:
    """Return the environment variables that make a process see only these GPUs."""
    return dict.fromkeys(_variables(), gpus)


def _variables() -> tuple[str, ...]:
    return (_HIP, _CUDA) if _is_rocm() else (_CUDA,)


def _is_rocm() -> bool:
    """Read `torch.version.hip` without importing torch, which is slow."""
    spec = find_spec("torch")
    assert spec
    return bool(runpy.run_path(str(Path(spec.origin or "").with_name("version.py")))["hip"])
