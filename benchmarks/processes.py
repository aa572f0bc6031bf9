"""Run each measurement in a new process, so that peak memory is measured separately for each."""

import contextlib
import importlib
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from benchmarks.workloads import Job, Result

T = TypeVar("T")
CONTEXT = multiprocessing.get_context("spawn")


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a newly spawned process, and return its result."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


def measure(framework: str, job: Job, *settings: Any) -> Result:
    """Run a job with `run_<framework>.run(job, folder, *settings)`. Logs each step to stderr."""
    result = in_new_process(_measure, framework, job, *settings)
    print(framework, *settings, result, file=sys.stderr)
    return result


def _measure(framework: str, job: Job, *settings: Any) -> Result:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        steps = importlib.import_module(f"benchmarks.run_{framework}").run(job, folder, *settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Result(steps, peak * (1 if sys.platform == "darwin" else 1024))
