"""This machine: its devices, shared memory, disk and sandbox."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from burnish.errors import UserError, first_line
from burnish.plugins.sandboxed import Sandboxed
from burnish.tools.doctor.results import CheckResult, gigabytes

SHARED_MEMORY = Path("/dev/shm")
DRIVERS = {"an NVIDIA": Path("/dev/nvidiactl"), "an AMD": Path("/dev/kfd")}
_AMPLE_SHARED_MEMORY = 1e9
_AMPLE_DISK = 10e9
"""The quick start, with its model, takes about half of this."""


def check_devices() -> Iterator[CheckResult]:
    import torch

    from burnish.model.device import available_memory, choose_dtype, describe

    cpu, gpus = torch.device("cpu"), torch.cuda.device_count() if torch.cuda.is_available() else 0
    yield CheckResult("ok", f"There is {describe(cpu)}, with {gigabytes(available_memory(cpu))}.")
    for device in (torch.device("cuda", number) for number in range(gpus)):
        try:
            dtype = choose_dtype("auto", device)
            ones = torch.ones(64, 64, dtype=dtype, device=device)
            if (ones @ ones).ne(64).any().item():
                raise RuntimeError("a matrix product came out wrong")
            free = gigabytes(available_memory(device))
            yield CheckResult(
                "ok", f"{device} is {describe(device)}, with {free} free, in {dtype}."
            )
        except RuntimeError as error:
            remedy = "Install a build of torch for this GPU, and a driver for that build."
            yield CheckResult("FAILED", f"{device} does not compute: {first_line(error)}. {remedy}")
    build = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "the CPU alone"
    for maker, driver in DRIVERS.items():
        if not gpus and driver.exists():
            yield CheckResult(
                "warning",
                f"There is {maker} GPU's driver, but torch {torch.__version__}, built for {build}, "
                "sees no GPU. Install the build for it, and check the driver's version and any "
                "variable that ends in _VISIBLE_DEVICES.",
            )
    if not gpus and not shutil.which("gcc"):
        yield CheckResult("warning", "There is no `gcc`. With it, training on a CPU is faster.")


def check_shared_memory() -> Iterator[CheckResult]:
    if not SHARED_MEMORY.is_dir():
        yield CheckResult("skipped", f"There is no {SHARED_MEMORY}.")
    elif (free := shutil.disk_usage(SHARED_MEMORY).free) < _AMPLE_SHARED_MEMORY:
        yield CheckResult(
            "warning",
            f"{SHARED_MEMORY} has {gigabytes(free)} free. One process needs none, but several "
            "GPUs, Ray and vLLM do. In Docker, pass --shm-size=16g.",
        )
    else:
        yield CheckResult("ok", f"{SHARED_MEMORY} has {gigabytes(free)} free.")


def check_disk(run: Path, needed: float | None = None) -> Iterator[CheckResult]:
    """`needed` is in bytes, if the run's model is known."""
    home = nearest_folder(run)
    free = shutil.disk_usage(home).free
    found = f"{home} has {gigabytes(free)} free"
    if not os.access(home, os.W_OK | os.X_OK):
        yield CheckResult("FAILED", f"{home} cannot be written. Set `run.dir` to a place that can.")
    elif needed is None:
        little = free < _AMPLE_DISK
        note = " A checkpoint takes 12 bytes for each parameter." * little
        yield CheckResult("warning" if little else "ok", f"{found}.{note}")
    elif needed > free:
        remedy = "Move `run.dir`, or lower `train.keep_last` or `train.keep_best`."
        yield CheckResult(
            "FAILED", f"{found}, and the run needs up to {gigabytes(needed)}. {remedy}"
        )
    else:
        yield CheckResult(
            "ok", f"{found}. What the run has yet to save takes up to {gigabytes(needed)}."
        )


def nearest_folder(path: Path) -> Path:
    path = path.expanduser().absolute()
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def check_sandbox() -> Iterator[CheckResult]:
    try:
        Sandboxed.model_construct().jail.require("This machine")
        yield CheckResult("ok", "A program ran in it.")
    except UserError as error:
        users = "the `code` and `reasoning_gym` rewards and the `python` tool"
        yield CheckResult("warning", f"{error} Only {users} need it.")
