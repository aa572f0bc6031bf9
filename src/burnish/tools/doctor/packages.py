"""Whether packages with compiled parts really import. One built for another torch installs without
complaint, and then fails or crashes, often from inside `transformers`. So another process tries."""

import json
import platform
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from burnish.tools.doctor.results import CheckResult

_REQUIRED = ("torch", "numpy", "pyarrow.parquet", "safetensors.torch", "tokenizers")
_REQUIRED_LAST = ("transformers.models.llama.modeling_llama", "peft")
"""These are tried last, because they import some optional packages if those are installed."""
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


def check_packages() -> Iterator[CheckResult]:
    """Check that the required packages, and the installed optional ones, can be imported.

    A compiled package that was built for another version of torch installs without an error, and
    then fails or crashes on import, often inside `transformers`. The imports therefore run in a
    subprocess.
    """
    optional = [name for name in _OPTIONAL if find_spec(_top_package(name))]
    names = [*_REQUIRED, *optional, *_REQUIRED_LAST]
    problems = dict(zip(names, _try_imports(names), strict=True))
    working = ", ".join(
        _name_with_version(name) for name, problem in problems.items() if not problem
    )
    yield CheckResult(
        "ok",
        f"{_name_with_version('burnish')} on Python {platform.python_version()} imports {working}.",
    )
    for name, problem in problems.items():
        if problem and name in optional:
            remedy = f"Install a build of it for {_name_with_version('torch')}, or uninstall it."
            yield CheckResult(
                "warning", f"{_name_with_version(name)} does not import ({problem}). {remedy}"
            )
        elif problem:
            remedy = "Fix any package named above, or else reinstall this one."
            yield CheckResult(
                "FAILED", f"{_name_with_version(name)} does not import ({problem}). {remedy}"
            )


def _try_imports(names: Sequence[str]) -> list[str | None]:
    """Import each module in a subprocess, and return its error, or None if it imported.

    After a crash, a new subprocess tries the remaining modules.
    """
    if not names:
        return []
    command = [sys.executable, "-Pc", _IMPORT_SCRIPT, json.dumps([list(map(str, sys.path)), names])]
    try:
        process = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
        printed, exit_reason = process.stdout, f"it ended Python with status {process.returncode}"
        with suppress(ValueError):
            exit_reason = f"it crashed Python with {signal.Signals(-process.returncode).name}"
    except subprocess.TimeoutExpired as expired:
        printed, exit_reason = expired.stdout or b"", f"it took over {_TIMEOUT_SECONDS} s"
    lines = printed.decode(errors="replace").splitlines()
    results = [
        json.loads(line.removeprefix(_RESULT_PREFIX))
        for line in lines
        if line.startswith(_RESULT_PREFIX)
    ]
    return (
        results
        if len(results) == len(names)
        else [*results, exit_reason, *_try_imports(names[len(results) + 1 :])]
    )


def _top_package(name: str) -> str:
    return name.partition(".")[0]


def _name_with_version(name: str) -> str:
    with suppress(PackageNotFoundError):
        return f"{_top_package(name)} {version(_top_package(name))}"
    return _top_package(name)
