"""Profile a step on the CPU with torch's profiler, by phase and kernel. It needs the C kernels.

    python -m benchmarks.breakdown [--workload reason] [--dtype bfloat16] [--steps 1]

It reports the last step.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from torch.profiler import profile, record_function

from benchmarks import run_burnish
from benchmarks.jobs import make_job
from benchmarks.workloads import WORKLOADS, parse_options
from burnish.kernels.cpu.library import DTYPE_FLAGS, library
from burnish.learner.torch_learner import TorchLearner
from burnish.training.rl import RLTrainer

_KERNELS = {
    **dict.fromkeys(("decoder", "layer"), "decoder layers, in C"),
    "sample": "sampling from the logits, in C",
    "product": "the head, in C",
    "tree_forward": "tree attention, in C",
    "tree_backward": "tree attention, in C",
    "project_rows": "looking up and checking the rollout's products, in C",
    **dict.fromkeys(("softmax_forward", "softmax_backward"), "the head's softmax, in C"),
    **dict.fromkeys(
        ("rms_norm_forward", "rms_norm_backward", "swiglu_forward", "swiglu_backward", "rope"),
        "norms, RoPE and SwiGLU, in C",
    ),
}
_OPERATORS = dict.fromkeys(
    ("aten::mm", "aten::addmm_", "mkldnn::_linear_pointwise"), "matrix products"
)
_MIN_SECONDS = 0.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workload", choices=WORKLOADS, default="reason")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parse_options(parser, steps=1)
    for kernels in map(library, DTYPE_FLAGS):
        for name in _KERNELS:
            if hasattr(kernels, name):  # Some kernels are only in the float32 build.
                setattr(kernels, name, record_function(name)(getattr(kernels, name)))
    phases: dict[str, Counter[str]] = {"Rollout": Counter(), "Update": Counter()}
    with (
        mock.patch.object(
            RLTrainer,
            "_collect_rollouts",
            _profiled(RLTrainer._collect_rollouts, phases["Rollout"]),
        ),
        mock.patch.object(TorchLearner, "update", _profiled(TorchLearner.update, phases["Update"])),
        tempfile.TemporaryDirectory() as folder,
    ):
        job = make_job(WORKLOADS[options.workload], options.gsm8k, 1 + options.steps, Path(folder))
        step = run_burnish.run(replace(job, dtype=options.dtype), folder)[-1]
    print(f"{step.tokens} tokens; a forward pass is {step.forward_flops / 1e12:.2f} TFLOP.\n")
    print("| Phase | Part | Seconds |\n|---|---|---|")
    for phase, parts in phases.items():
        for part, seconds in parts.most_common():
            print(f"| {phase} | {part} | {seconds:.1f} |")


def _profiled(method: Callable[..., Any], parts: Counter[str]) -> Callable[..., Any]:
    """Wrap `method` so that each call replaces `parts` with its seconds per kind of kernel."""

    def run(*arguments: Any) -> Any:
        with profile() as trace:
            started = time.perf_counter()
            result = method(*arguments)
            elapsed = time.perf_counter() - started
        found: Counter[str] = Counter()
        for event in trace.key_averages():
            if part := (_KERNELS | _OPERATORS).get(event.key):
                found[part] += event.self_cpu_time_total / 1e6
        parts.clear()
        parts.update({part: s for part, s in found.items() if s >= _MIN_SECONDS})
        parts["small operations, and Python"] = elapsed - parts.total()
        return result

    return run


if __name__ == "__main__":
    main()
