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

_NEEDED = ("torch", "numpy", "pyarrow.parquet", "safetensors.torch", "tokenizers")
_LAST = ("transformers.models.llama.modeling_llama", "peft")
"""They import some of the others, if those are installed."""
_OTHERS = (
    "triton torchvision torchaudio torchao flash_attn xformers.ops bitsandbytes deepspeed apex "
    "transformer_engine.pytorch vllm sgl_kernel ray"
).split()
_SECONDS = 600
_MARK = "burnish-import "
_TRYING = f"""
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
    print("\\n{_MARK}" + json.dumps(problem), flush=True)
"""


def check_packages() -> Iterator[CheckResult]:
    others = [name for name in _OTHERS if find_spec(_top(name))]
    names = [*_NEEDED, *others, *_LAST]
    problems = dict(zip(names, _try(names), strict=True))
    fine = ", ".join(_named(name) for name, problem in problems.items() if not problem)
    yield CheckResult(
        "ok", f"{_named('burnish')} on Python {platform.python_version()} imports {fine}."
    )
    for name, problem in problems.items():
        if problem and name in others:
            remedy = f"Install a build of it for {_named('torch')}, or uninstall it."
            yield CheckResult("warning", f"{_named(name)} does not import ({problem}). {remedy}")
        elif problem:
            remedy = "Mend any package named above, or else install it again."
            yield CheckResult("FAILED", f"{_named(name)} does not import ({problem}). {remedy}")


def _try(names: Sequence[str]) -> list[str | None]:
    """What went wrong with each. After a crash, a new process tries the rest."""
    if not names:
        return []
    command = [sys.executable, "-Pc", _TRYING, json.dumps([list(map(str, sys.path)), names])]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
        printed, ending = done.stdout, f"it ended Python with status {done.returncode}"
        with suppress(ValueError):
            ending = f"it crashed Python with {signal.Signals(-done.returncode).name}"
    except subprocess.TimeoutExpired as late:
        printed, ending = late.stdout or b"", f"it took over {_SECONDS} s"
    lines = printed.decode(errors="replace").splitlines()
    found = [json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK)]
    return found if len(found) == len(names) else [*found, ending, *_try(names[len(found) + 1 :])]


def _top(name: str) -> str:
    return name.partition(".")[0]


def _named(name: str) -> str:
    with suppress(PackageNotFoundError):
        return f"{_top(name)} {version(_top(name))}"
    return _top(name)
