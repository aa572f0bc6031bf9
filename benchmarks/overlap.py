"""Measure steps per minute with and without `rollout.max_lag`, when rewards are slow.

    python -m benchmarks.overlap [--steps 6]

Each reward takes as long as an update. The learner and the sampler have half of the cores each.
Run it on a quiet machine.
"""

import argparse
import asyncio
import statistics
import tempfile
from collections.abc import Mapping
from typing import Any

from benchmarks.processes import in_new_process
from benchmarks.run_burnish import train
from benchmarks.workloads import WORKLOADS, Job, gsm8k_job, hash_reward, parse_options

_DEDICATED_SAMPLER = {"placement.samplers": 1}
_RUNS = {
    "`max_lag=0`": _DEDICATED_SAMPLER,
    "`max_lag=1`": _DEDICATED_SAMPLER | {"rollout.max_lag": 1},
    "`max_lag=0`, in one process on all cores": {},
}


def main() -> None:
    options = parse_options(argparse.ArgumentParser(description=__doc__.partition("\n")[0]), 6)
    workload = WORKLOADS["brief"]
    trial = in_new_process(_run, gsm8k_job(workload, options.gsm8k, 4), 0, _DEDICATED_SAMPLER)
    wait = statistics.mean(step["time/update"] for step in trial)
    print(f"Each reward waits {wait:.1f} s.\n")
    print("| Run | Steps a minute | Ratio | Seconds of an update | Largest lag |")
    print("|---|---|---|---|---|", flush=True)
    job, rates = gsm8k_job(workload, options.gsm8k, options.steps + 2), []
    for name, settings in _RUNS.items():
        steps = in_new_process(_run, job, wait, settings)
        rates.append(60 / statistics.mean(step["time/step"] for step in steps))
        update = statistics.mean(step["time/update"] for step in steps)
        lag = max(step.get("lag/max", 0) for step in steps)
        ratio = rates[-1] / rates[0]
        print(f"| {name} | {rates[-1]:.2f} | {ratio:.2f}x | {update:.1f} | {lag} |", flush=True)


def _run(job: Job, wait: float, settings: Mapping[str, Any]) -> list[dict[str, float]]:
    """Return each step's metrics, except the first and last, which fill and drain the pipeline."""

    async def reward(response: str) -> float:
        await asyncio.sleep(wait)
        return hash_reward(response)

    with tempfile.TemporaryDirectory() as folder:
        run = train(job, folder, {"reward": reward, "grading.timeout": 600, **settings})
        return run.metrics[2:-1]


if __name__ == "__main__":
    main()
