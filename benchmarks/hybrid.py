"""Time a step of `fewshot` on a random hybrid model: on the shared tier, the plain tier and in TRL.

    python -m benchmarks.hybrid [--steps 1] [--runs shared plain trl] [--trl-micro-batch 2]

Each run gets a new process, in float32. The two slow ones warm up on short prompts, which saves
nearly a whole step of each. Run it on a quiet machine.
"""

import argparse
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks import shapes
from benchmarks.processes import measure
from benchmarks.workloads import MODEL, WORKLOADS, Job, Result, gsm8k_job, parse_options

_RUNS = ("shared", "plain", "trl")
_COLUMNS = ("Run", "Seconds per step", "Tokens/s", "Times slower than the first", "Peak memory")
_WARM_UP_CHARACTERS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", nargs="+", choices=_RUNS, default=_RUNS)
    parser.add_argument("--trl-micro-batch", type=int, default=2)
    options = parse_options(parser, steps=1)
    workload = replace(WORKLOADS["fewshot"], trl_micro_batch=options.trl_micro_batch)
    job = gsm8k_job(workload, options.gsm8k, 1 + options.steps)
    with tempfile.TemporaryDirectory() as folder:
        parameters = shapes.save_hybrid(MODEL, Path(folder))
        results = {x: _run(x, replace(job, model=folder, dtype="float32")) for x in options.runs}

    versions = (f"{name} {version(name)}" for name in ("burnish", "trl", "torch", "transformers"))
    print(f"{parameters / 1e6:.0f}M parameters", *versions, sep=", ", end="\n\n")
    print("|", " | ".join(_COLUMNS), "|\n" + "|---" * len(_COLUMNS) + "|")
    for name, result in results.items():
        speed, seconds = result.tokens_per_second, result.median(lambda step: step.seconds)
        ratio = results[options.runs[0]].tokens_per_second / speed
        memory = result.peak_bytes / 1e9
        print(f"| {name} | {seconds:.1f} | {speed:.1f} | {ratio:.2f}x | {memory:.1f} GB |")


def _run(name: str, job: Job) -> Result:
    if name == "trl":
        return measure("trl", job, True)
    if name == "plain":
        count = job.workload.prompts_per_step
        short = [prompt[-_WARM_UP_CHARACTERS:] for prompt in job.prompts[:count]]
        job = replace(job, prompts=short + job.prompts[count:])
    return measure("burnish", job, {"model.tier": name})


if __name__ == "__main__":
    main()
