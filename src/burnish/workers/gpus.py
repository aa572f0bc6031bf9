"""The variables that choose a process's GPUs.

ROCR_VISIBLE_DEVICES acts below the other two, whose numbers count within what it leaves. So it is
never changed. Above it, ROCm reads HIP's variable, or else CUDA's, and vLLM wants the two equal.
"""

import os
import runpy
from importlib.util import find_spec
from pathlib import Path

_CUDA, _HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def visible() -> str | None:
    """This process's, with commas between them. None is all."""
    return next((os.environ[name] for name in _variables() if name in os.environ), None)


def assigning(gpus: str) -> dict[str, str]:
    """The environment of a process that is to see only these."""
    return dict.fromkeys(_variables(), gpus)


def _variables() -> tuple[str, ...]:
    return (_HIP, _CUDA) if _is_rocm() else (_CUDA,)


def _is_rocm() -> bool:
    """`torch.version.hip`, without importing torch."""
    spec = find_spec("torch")
    assert spec
    return bool(runpy.run_path(str(Path(spec.origin or "").with_name("version.py")))["hip"])
