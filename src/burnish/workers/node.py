"""What a worker finds on its node: its GPUs, its network interface and the shared storage.

ROCm reads HIP_VISIBLE_DEVICES, or else CUDA_VISIBLE_DEVICES, and vLLM requires the two to be equal.
Both index into the GPUs that ROCR_VISIBLE_DEVICES selects, so that variable is never changed.
"""

import ipaddress
import os
import runpy
import socket
from importlib.util import find_spec
from pathlib import Path

import psutil

from burnish.errors import UserError


def visible_gpus() -> str | None:
    """Return this process's visible GPUs, separated by commas, or None if it sees them all."""
    return next((os.environ[name] for name in _gpu_variables() if name in os.environ), None)


def environment_for_gpus(gpus: str) -> dict[str, str]:
    """Return the environment variables that make a process see only these GPUs."""
    return dict.fromkeys(_gpu_variables(), gpus)


def environment_for_cpus(cpus: int) -> dict[str, str]:
    """Return the environment variables that set a new worker's thread count and malloc arenas."""
    # The model runs outside the main thread, and our malloc settings apply to only one arena.
    return {"OMP_NUM_THREADS": str(cpus), "MALLOC_ARENA_MAX": "1"}


def find_interface(address: str) -> str | None:
    """Return the name of the network interface that has this address."""
    own = ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0])
    wanted = "127.0.0.1" if own.is_loopback else str(own)
    for name, addresses in psutil.net_if_addrs().items():
        if any(found.address == wanted for found in addresses):
            return name
    return None


def require_shared_file(file: Path) -> None:
    """Raise `UserError` unless this node can see a file that the driver can see."""
    if not file.exists():
        raise UserError(
            f"The node {socket.gethostname()} cannot see {file.parent}. `run.dir` and a model's "
            "folder must be on storage that all nodes share, at the same path."
        )


def _gpu_variables() -> list[str]:
    return [*(["HIP_VISIBLE_DEVICES"] if _is_rocm() else []), "CUDA_VISIBLE_DEVICES"]


def _is_rocm() -> bool:
    """Return whether torch is a ROCm build. This avoids importing torch, which is slow."""
    spec = find_spec("torch")
    assert spec
    return bool(runpy.run_path(str(Path(spec.origin or "").with_name("version.py")))["hip"])
