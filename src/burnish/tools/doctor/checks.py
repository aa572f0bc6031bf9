"""The checks that `burnish doctor` makes of this machine: packages, devices, disk and sandbox."""

import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from burnish.errors import UserError, first_line
from burnish.plugins.options import Sandboxed

_REQUIRED = ("torch", "numpy", "pyarrow.parquet", "safetensors.torch", "tokenizers")
_REQUIRED_LAST = ("transformers.models.llama.modeling_llama", "peft")
"""Required modules that are imported last, since they import any installed optional package."""
_OPTIONAL = (
    "triton torchvision torchaudio torchao flash_attn xformers.ops bitsandbytes deepspeed apex "
    "transformer_engine.pytorch vllm sgl_kernel ray"
).split()
_TIMEOUT_SECONDS = 600
_RESULT_PREFIX = "burnish-import "
_IMPORT_SCRIPT = f"""
import importlib, json, sys
sys.path[:], names = json.loads(sys.argv[1])
for name in names:
    try:
        importlib.import_module(name)
        problem = None
    except BaseException as error:
        while error.__cause__:
            error = error.__cause__
        problem = type(error).__name__ + ": " + str(error).strip().partition("\\n")[0][:300]
    print("\\n{_RESULT_PREFIX}" + json.dumps(problem), flush=True)
"""

_SHARED_MEMORY = Path("/dev/shm")
_DRIVERS = {"an NVIDIA": Path("/dev/nvidiactl"), "an AMD": Path("/dev/kfd")}
_MIN_SHARED_MEMORY_BYTES = 1e9
_MIN_DISK_BYTES = 10e9
"""The free disk space below which the doctor warns. The quick start needs about half of this."""


class CheckResult(NamedTuple):
    """The outcome of one check, which `burnish doctor` prints as one line."""

    status: Literal["ok", "skipped", "warning", "FAILED"]
    text: str
    """What the check found and, if that is a problem, how to fix it."""


def format_size(size: float) -> str:
    """Format a number of bytes in GB, or in MB if it is under 0.1 GB."""
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.0f} MB"


def check_packages() -> Iterator[CheckResult]:
    """Check that the required packages, and the installed optional ones, can be imported.

    A compiled package that was built for another version of torch installs without an error, and
    then fails or crashes on import, often inside `transformers`. The imports therefore run in a
    subprocess.
    """
    optional = [name for name in _OPTIONAL if find_spec(name.partition(".")[0])]
    names = [*_REQUIRED, *optional, *_REQUIRED_LAST]
    problems = dict(zip(names, _try_imports(names), strict=True))
    working = ", ".join(_with_version(name) for name in names if not problems[name])
    python = f"Python {platform.python_version()}"
    yield CheckResult("ok", f"{_with_version('burnish')} on {python} imports {working}.")
    for name in filter(problems.get, names):
        found = f"{_with_version(name)} does not import ({problems[name]})."
        if name in optional:
            remedy = f"Install a build of it for {_with_version('torch')}, or uninstall it."
            yield CheckResult("warning", f"{found} {remedy}")
        else:
            remedy = "Fix any package named above, or else reinstall this one."
            yield CheckResult("FAILED", f"{found} {remedy}")


def _try_imports(names: Sequence[str]) -> list[str | None]:
    """Import each module in a subprocess, and return its error, or None if it imported.

    After a crash, a new subprocess tries the remaining modules.
    """
    if not names:
        return []
    command = [sys.executable, "-Pc", _IMPORT_SCRIPT, json.dumps([list(map(str, sys.path)), names])]
    try:
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},  # Importing bitsandbytes can download code.
        )
        printed, exit_reason = process.stdout, f"it ended Python with status {process.returncode}"
        with suppress(ValueError):
            exit_reason = f"it crashed Python with {signal.Signals(-process.returncode).name}"
    except subprocess.TimeoutExpired as expired:
        printed, exit_reason = expired.stdout or b"", f"it took over {_TIMEOUT_SECONDS} s"
    lines = re.findall(f"^{_RESULT_PREFIX}(.*)", printed.decode(errors="replace"), re.MULTILINE)
    results = list(map(json.loads, lines))
    if len(results) < len(names):
        results += [exit_reason, *_try_imports(names[len(results) + 1 :])]
    return results


def _with_version(module: str) -> str:
    """Name the package that holds a module, with its version if that is known."""
    package = module.partition(".")[0]
    with suppress(PackageNotFoundError):
        return f"{package} {version(package)}"
    return package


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
            found = f"{describe(device)}, with {format_size(available_memory(device))} free"
            yield CheckResult("ok", f"{device} is {found}, in {dtype}.")
        except RuntimeError as error:
            remedy = "Install a build of torch for this GPU, and a driver for that build."
            yield CheckResult("FAILED", f"A test on {device} failed: {first_line(error)}. {remedy}")
    build = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "the CPU only"
    for vendor, driver in _DRIVERS.items():
        if not gpus and driver.exists():
            yield CheckResult(
                "warning",
                f"Found {vendor} GPU's driver, but torch {torch.__version__}, built for {build}, "
                "sees no GPU. Install a build of torch for that GPU, and check the driver's "
                "version and any environment variable that ends in _VISIBLE_DEVICES.",
            )
    if gpus and (problem := find_triton_compiler_problem()):
        yield CheckResult("warning", f"{problem} Until then, the slower plain kernels will run.")
    if not gpus and not shutil.which("gcc"):
        yield CheckResult("warning", "`gcc` is not installed. Install it to train faster on a CPU.")


def find_triton_compiler_problem() -> str | None:
    """Return why Triton cannot compile its launchers (Python C extensions), or None if it can."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return "Triton needs a C compiler, and none was found. Install `gcc`."
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (headers / "Python.h").exists():
        return f"Triton needs Python.h, which is not in {headers}. Install python3-dev."
    command = [compiler, "-fsyntax-only", f"-I{headers}", "-xc", "-"]
    try:
        subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return (
            f"Triton needs a C compiler, and `{compiler}` cannot compile Python.h. "
            "Install `gcc` and libc6-dev, and unset `CC` or set it to a working compiler."
        )
    return None


def check_shared_memory() -> Iterator[CheckResult]:
    """Warn if /dev/shm is too small for several GPUs, Ray or vLLM."""
    if not _SHARED_MEMORY.is_dir():
        yield CheckResult("skipped", f"There is no {_SHARED_MEMORY}.")
    elif (free := shutil.disk_usage(_SHARED_MEMORY).free) < _MIN_SHARED_MEMORY_BYTES:
        yield CheckResult(
            "warning",
            f"{_SHARED_MEMORY} has {format_size(free)} free. One process needs none, but several "
            "GPUs, Ray and vLLM do. In Docker, pass --shm-size=16g.",
        )
    else:
        yield CheckResult("ok", f"{_SHARED_MEMORY} has {format_size(free)} free.")


def check_disk(run: Path, needed: float | None = None) -> Iterator[CheckResult]:
    """Check that the folder `run` can be written and has enough free space.

    `needed` is the run's size in bytes, or None if the model is not known.
    """
    existing = find_existing_folder(run)
    free = shutil.disk_usage(existing).free
    found = f"{existing} has {format_size(free)} free"
    if not os.access(existing, os.W_OK | os.X_OK):
        yield CheckResult("FAILED", f"{existing} is not writable. Set `run.dir` to another folder.")
    elif needed is None:
        is_low = free < _MIN_DISK_BYTES
        note = " A checkpoint takes 12 bytes for each parameter." * is_low
        yield CheckResult("warning" if is_low else "ok", f"{found}.{note}")
    elif needed > free:
        found += f", and the run needs up to {format_size(needed)}."
        remedy = "Move `run.dir`, or lower `train.keep_last` or `train.keep_best`."
        yield CheckResult("FAILED", f"{found} {remedy}")
    else:
        yield CheckResult("ok", f"{found}. The run needs up to {format_size(needed)} more.")


def find_existing_folder(path: Path) -> Path:
    """Return `path` if it is a folder, or else its closest ancestor that exists."""
    path = path.expanduser().absolute()
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def check_sandbox() -> Iterator[CheckResult]:
    """Run a program in the sandbox. Failure is only a warning, because few runs need it."""
    try:
        Sandboxed.model_construct().sandbox.require("This machine")
        yield CheckResult("ok", "A test program ran in the sandbox.")
    except UserError as error:
        users = "the `code` and `reasoning_gym` rewards and the `python` tool"
        yield CheckResult("warning", f"{error} Only {users} need it.")
