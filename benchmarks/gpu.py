"""Validate a GPU, in three stages that need no network and use random weights.

    python -m benchmarks.gpu correctness | speed | resume [--output results.json] [--rehearse]

Each check has a process of its own, so that a failure, a crash or a hang cannot hide the others.
The results are written as JSON after each check. `--rehearse` runs on a CPU, at a tiny size.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_checks import CHECKS
from burnish.model.device import choose_device, describe
from burnish.plugins.awaiting import count_cpu_cores

_ROOT = Path(__file__).parents[1]
_PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu", "--verbosity=-1", "-p", "no:cacheprovider"]
"""Its output is parsed, so the verbosity is absolute. `-q` would add to any in PYTEST_ADDOPTS."""
_PYTEST += ["-o", "faulthandler_timeout=0"]  # Only `--seconds` limits a slow compilation.
_TEST_FILES = ("tests/gpu/test_triton.py", "tests/gpu/test_flex.py", "tests/gpu/test_runs.py")
"""The kernels come first, because a fault in one of them would explain a failed whole step."""
_QUOTED_CHARACTERS = 4000


def main() -> int:
    options, started = _options(), time.monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    device = choose_device("cpu" if options.rehearse else "cuda")
    # Triton's distribution has another name on ROCm, so ask the modules for their versions.
    modules = filter(find_spec, ("torch", "transformers", "triton"))
    versions = {name: import_module(name).__version__ for name in modules}
    results: dict[str, Any] = {}
    report = {"stage": options.stage, "device": describe(device), **versions, "checks": results}
    if options.stage == "correctness":
        commands, workers = _test_commands(), min(8, count_cpu_cores())
    else:  # These are timed, so they run one at a time.
        module = [sys.executable, "-m", "benchmarks.gpu_checks"]
        commands = {name: [*module, name, device.type] for name in CHECKS[options.stage]}
        workers = 1
    commands = {name: x for name, x in commands.items() if options.only in name}
    seconds = options.seconds / 2 if len(commands) > 1 else options.seconds

    def run(command: list[str]) -> dict[str, Any]:
        left = started + options.seconds - time.monotonic()
        return run_check(command, min(seconds, left)) if left >= 1 else {"status": "not run"}

    with ThreadPoolExecutor(workers) as pool:
        names = {pool.submit(run, command): name for name, command in commands.items()}
        for future in as_completed(names):
            results[names[future]] = result = future.result()
            options.output.write_text(json.dumps(report, indent=2), encoding="utf-8")
            print(f"{names[future]}: {result['status']}", result.get("figures", ""), flush=True)
    counts = Counter(result["status"] for result in results.values())
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"{summary or 'No check matches --only'}, in {time.monotonic() - started:.0f} s.")
    if counts.keys() & {"not run", "timed out"}:
        print("To give those checks more time, raise --seconds, or select them with --only.")
    print(f"The results are in {options.output}.")
    return int(not counts or not counts.keys() <= {"passed", "skipped"})


def run_check(command: list[str], seconds: float) -> dict[str, Any]:
    """Run a check, and return its status, the end of its output, and any figures.

    The figures are a line of its output that is a JSON object. A check that cannot run gives the
    reason there, under the key `skipped`.
    """
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=_ROOT, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    if status == "passed" and re.search(r"^\d+ skipped", output, re.MULTILINE):
        status = "skipped"  # pytest's summary would start with the passed tests, if there were any.
    result: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - started, 1)}
    if figures := [line for line in output.splitlines() if line.startswith('{"')]:
        result["figures"] = json.loads(figures[-1])
        if "skipped" in result["figures"]:
            result["status"] = "skipped"
    return result | {"output": output[-_QUOTED_CHARACTERS:]}


def _test_commands() -> dict[str, list[str]]:
    """Return a pytest command for each test function of the kernels and of whole steps."""
    collect = [*_PYTEST, "--collect-only", *_TEST_FILES]
    listed = subprocess.run(collect, cwd=_ROOT, stdout=subprocess.PIPE, text=True)
    if listed.returncode:
        sys.exit(f"The tests could not be collected:\n{listed.stdout}")
    tests = (line.partition("[")[0] for line in listed.stdout.splitlines() if "::" in line)
    return {test.partition("::")[2]: [*_PYTEST, "--tb=short", test] for test in tests}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("stage", choices=["correctness", *CHECKS])
    parser.add_argument("--output", type=Path, help="the JSON file; by default gpu-STAGE.json")
    parser.add_argument("--only", default="", help="run only the checks with this in their name")
    parser.add_argument("--seconds", type=float, default=450, help="the stage's time limit")
    parser.add_argument("--rehearse", action="store_true", help="dry run on a CPU, at a tiny size")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Without one, pass --rehearse")
    options.output = options.output or Path(f"gpu-{options.stage}.json")
    return options


if __name__ == "__main__":
    sys.exit(main())
