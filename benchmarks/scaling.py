"""Measure how time and memory grow with ten times the prompts, or prompts ten times as long.

    python -m benchmarks.scaling [--steps 1]

Each job has a new process. Run it on a quiet machine.
"""

import argparse
from dataclasses import replace

from benchmarks.processes import measure
from benchmarks.workloads import Job, Workload, gsm8k_job, parse_options

_BASE = Workload(2, 32, worked_examples=2, trl_micro_batch=8)
_TIMES = 10


def main() -> None:
    options = parse_options(argparse.ArgumentParser(description=__doc__.partition("\n")[0]), 1)

    def job(workload: Workload) -> Job:
        return gsm8k_job(workload, options.gsm8k, steps=1 + options.steps)

    base = job(_BASE)
    jobs = {
        "The base": base,
        "Ten times the prompts": job(
            replace(_BASE, prompts_per_step=_TIMES * _BASE.prompts_per_step)
        ),
        "Each prompt ten times over": replace(
            base, prompts=["\n\n".join([p] * _TIMES) for p in base.prompts]
        ),
    }
    print("| Job | Distinct tokens | Forward TFLOP | Seconds a step | Peak GB |")
    print("|---|---|---|---|---|", flush=True)
    first: list[float] = []
    for name, each in jobs.items():
        result = measure("burnish", each)
        figures = [
            result.median(lambda step: step.distinct_tokens),
            result.median(lambda step: step.forward_flops) / 1e12,
            result.median(lambda step: step.seconds),
            result.peak_bytes / 1e9,
        ]
        cells = [f"{x:.{digits}f}" for x, digits in zip(figures, (0, 2, 1, 1), strict=True)]
        if first:
            cells = [f"{c} ({x / y:.1f}x)" for c, x, y in zip(cells, figures, first, strict=True)]
        first = first or figures
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
