"""This machine: its devices, shared memory, disk and sandbox."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from burnish.errors import UserError, first_line
from burnish.plugins.sandboxed import Sandboxed
from burnish.tools.doctor.results import CheckResult, format_size

SHARED_MEMORY = Path("/dev/shm")
DRIVERS = {"an NVIDIA": Path("/dev/nvidiactl"), "an AMD": Path("/dev/kfd")}
_MIN_SHARED_MEMORY_BYTES = 1e9
_MIN_DISK_BYTES = 10e9
"""Less free space gives a warning. The quick start and its model use about half of this."""


def check_devices() -> Iterator[CheckResult]:
    """Report the CPU and each GPU, and test a matrix product on each GPU."""
    import torch

    from burnish.model.device import available_memory, choose_dtype, describe

    cpu, gpus = torch.device("cpu"), torch.cuda.device_count() if torch.cuda.is_available() else 0
    yield CheckResult("ok", f"Found {describe(cpu)}, with {format_size(available_memory(cpu))}.")
    for device in (torch.device("cuda", index) for index in range(gpus)):
        try:
            dtype = choose_dtype("auto", device)
            ones = torch.ones(64, 64, dtype=dtype, device=device)
            if (ones @ ones).ne(64).any().item():
                raise RuntimeError("a matrix product gave a wrong result")
            free = format_size(available_memory(device))
            yield CheckResult(
                "ok", f"{device} is {describe(device)}, with {free} free, in {dtype}."
            )
        except RuntimeError as error:
            remedy = "Install a build of torch for this GPU, and a driver for that build."
            yield CheckResult("FAILED", f"A test on {device} failed: {first_line(error)}. {remedy}")
    build = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "the CPU only"
    for vendor, driver in DRIVERS.items():
        if not gpus and driver.exists():
            yield CheckResult(
                "warning",
                f"Found {vendor} GPU's driver, but torch {torch.__version__}, built for {build}, "
                "sees no GPU. Install a build of torch for that GPU, and check the driver's "
                "version and any environment variable that ends in _VISIBLE_DEVICES.",
            )
    if not gpus and not shutil.which("gcc"):
        yield CheckResult("warning", "`gcc` is not installed. Install it to train faster on a CPU.")


def check_shared_memory() -> Iterator[CheckResult]:
    """Warn if /dev/shm is too small for several GPUs, Ray or vLLM."""
    if not SHARED_MEMORY.is_dir():
        yield CheckResult("skipped", f"There is no {SHARED_MEMORY}.")
    elif (free := shutil.disk_usage(SHARED_MEMORY).free) < _MIN_SHARED_MEMORY_BYTES:
        yield CheckResult(
            "warning",
            f"{SHARED_MEMORY} has {format_size(free)} free. One process needs none, but several "
            "GPUs, Ray and vLLM do. In Docker, pass --shm-size=16g.",
        )
    else:
        yield CheckResult("ok", f"{SHARED_MEMORY} has {format_size(free)} free.")


def check_disk(run: Path, needed: float | None = None) -> Iterator[CheckResult]:
    """Check that the folder `run` can be written and has enough free space.

    `needed` is the run's size in bytes, or None if the model is not known.
    """
    existing = nearest_existing_folder(run)
    free = shutil.disk_usage(existing).free
    found = f"{existing} has {format_size(free)} free"
    if not os.access(existing, os.W_OK | os.X_OK):
        yield CheckResult(
            "FAILED", f"{existing} is not writable. Set `run.dir` to a writable folder."
        )
    elif needed is None:
        is_low = free < _MIN_DISK_BYTES
        note = " A checkpoint takes 12 bytes for each parameter." * is_low
        yield CheckResult("warning" if is_low else "ok", f"{found}.{note}")
    elif needed > free:
        remedy = "Move `run.dir`, or lower `train.keep_last` or `train.keep_best`."
        yield CheckResult(
            "FAILED", f"{found}, and the run needs up to {format_size(needed)}. {remedy}"
        )
    else:
        yield CheckResult("ok", f"{found}. The run needs up to {format_size(needed)} more.")


def nearest_existing_folder(path: Path) -> Path:
    """Return `path` if it is a folder, or else its closest ancestor that exists."""
    path = path.expanduser().absolute()
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def check_sandbox() -> Iterator[CheckResult]:
    """Run a program in the sandbox. Failure is only a warning, because few runs need it."""
    try:
        Sandboxed.model_construct().jail.require("This machine")
        yield CheckResult("ok", "A test program ran in the sandbox.")
    except UserError as error:
        users = "the `code` and `reasoning_gym` rewards and the `python` tool"
        yield CheckResult("warning", f"{error} Only {users} need it.")
