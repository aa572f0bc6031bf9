"""Compare Burnish with TRL on this machine's CPU, in generated tokens per second of step time.

    python -m benchmarks.speed [--workloads brief ...] [--steps 2] [--trl-micro-batches 4 8]

Each framework gets a new process for each workload, one at a time. Run it on a quiet machine.
"""

import argparse
import statistics
from importlib.metadata import version

import torch
import yaml

from benchmarks.processes import in_new_process, measure
from benchmarks.work import STEP_PASSES, matrix_rate
from benchmarks.workloads import WORKLOADS, gsm8k_job, parse_options

_COLUMNS = (
    "Workload",
    "Tokens/s",
    "TRL's",
    "Ratio",
    "Useful GFLOP/s",
    "Of the matrix rate",
    "Peak memory",
    "TRL's",
    "TRL's micro-batch",
)


def main() -> None:
    options = _options()
    names = ("burnish", "trl", "torch", "transformers")
    print(", ".join(f"{name} {version(name)}" for name in names), end="\n\n")
    print("|", " | ".join(_COLUMNS), "|\n" + "|---" * len(_COLUMNS) + "|", flush=True)
    overrides = {key: yaml.safe_load(value) for key, value in options.set}
    for name in options.workloads:
        job = gsm8k_job(WORKLOADS[name], options.gsm8k, steps=1 + options.steps)
        before, ours, after = _rate(), measure("burnish", job, overrides), _rate()
        rate = statistics.mean([before, after])
        useful = ours.median(lambda step: STEP_PASSES * step.forward_flops / step.seconds)
        sizes = options.trl_micro_batches or [job.workload.trl_micro_batch]
        tried = {size: measure("trl", job, size) for size in sizes}
        size, trl = max(tried.items(), key=lambda item: item[1].tokens_per_second)
        print(
            f"| `{name}` | {ours.tokens_per_second:.1f} | {trl.tokens_per_second:.1f} "
            f"| {ours.tokens_per_second / trl.tokens_per_second:.2f}x "
            f"| {useful / 1e9:.0f} | {useful / rate:.0%} of {rate / 1e9:.0f} "
            f"| {ours.peak_bytes / 1e9:.1f} GB | {trl.peak_bytes / 1e9:.1f} GB | {size} |",
            flush=True,
        )


def _rate() -> float:
    return in_new_process(matrix_rate, torch.device("cpu"), torch.float32)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--trl-micro-batches", type=int, nargs="+", help="sizes to try; the fastest is reported"
    )
    parser.add_argument(
        "--set",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="a Burnish config override, such as: model.kernels plain",
    )
    return parse_options(parser, steps=2)


if __name__ == "__main__":
    main()
