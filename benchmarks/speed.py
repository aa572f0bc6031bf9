"""Generated tokens per second of whole step, beside TRL, on this machine's CPU.

    python -m benchmarks.speed [--workloads brief ...] [--steps 2] [--trl-micro-batches 4 8]

Each framework gets a new process for each workload, one at a time. Run it on a quiet machine.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Result, Workload, prompts

GSM8K = Path(__file__).parents[2] / "shared/data/gsm8k/train.jsonl"


def main() -> None:
    options = _options()
    print(
        ", ".join(f"{name} {version(name)}" for name in ("burnish", "trl", "torch", "transformers"))
    )
    print("\n| Workload | Tokens/s | TRL's | Ratio | Peak memory | TRL's | TRL's micro-batch |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in options.workloads:
        workload = WORKLOADS[name]
        asked = prompts(workload, options.gsm8k, steps=1 + options.steps)
        ours = _in_new_process("burnish", workload, asked)
        sizes = options.trl_micro_batches or [workload.trl_micro_batch]
        tried = {size: _in_new_process("trl", workload, asked, size) for size in sizes}
        size, trl = max(tried.items(), key=lambda item: item[1].tokens_per_second)
        print(
            f"| `{name}` | {ours.tokens_per_second:.1f} | {trl.tokens_per_second:.1f} "
            f"| {ours.tokens_per_second / trl.tokens_per_second:.2f}x "
            f"| {ours.peak_bytes / 1e9:.1f} GB | {trl.peak_bytes / 1e9:.1f} GB | {size} |",
            flush=True,
        )


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one of warm-up")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", help="the fastest counts")
    parser.add_argument("--gsm8k", type=Path, default=GSM8K, help="GSM8K's train.jsonl")
    options = parser.parse_args()
    if not options.gsm8k.is_file():
        parser.error("give GSM8K's train.jsonl (from openai/grade-school-math) with --gsm8k")
    if options.steps < 1:
        parser.error("--steps must be 1 or more")
    return options


def _in_new_process(framework: str, workload: Workload, asked: list[str], *settings: int) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(_measure, framework, workload, asked, *settings).result()
    print(framework, *settings, result, file=sys.stderr)
    return result


def _measure(framework: str, workload: Workload, asked: list[str], *settings: int) -> Result:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        runner = importlib.import_module(f"benchmarks.run_{framework}")
        tokens, seconds = runner.run(workload, asked, folder, *settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Result(tokens, seconds, peak * (1 if sys.platform == "darwin" else 1024))


if __name__ == "__main__":
    main()
