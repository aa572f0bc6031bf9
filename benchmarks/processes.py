"""Measuring a framework in a process of its own, so that its peak memory is its own too."""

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
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


def measure(framework: str, job: Job, *settings: Any) -> Result:
    """`settings` go to the `run` of `run_<framework>.py`. Each step's figures go to stderr."""
    result = in_new_process(_measure, framework, job, *settings)
    print(framework, *settings, result, file=sys.stderr)
    return result


def _measure(framework: str, job: Job, *settings: Any) -> Result:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        steps = importlib.import_module(f"benchmarks.run_{framework}").run(job, folder, *settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Result(steps, peak * (1 if sys.platform == "darwin" else 1024))
