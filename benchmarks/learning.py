"""Train a recipe with three seeds, and report the held-out reward and the total time.

    python -m benchmarks.learning quickstart [key=value ...]

In brackets are 95% intervals over the held-out tasks. That of the gain is paired by task.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import burnish
from benchmarks.plots import plot_runs
from burnish.tools.evaluation.statistics import compare_paired, estimate_mean

SEEDS = (0, 1, 2)
COLUMNS = (
    "Seed | Held-out before | After | Gain | Cut off before | After | Largest mismatch | Seconds"
)


def format_interval(mean: float, low: float, high: float) -> str:
    return f"{mean:.1%} [{100 * low:.0f}, {100 * high:.0f}]"


def held_out_rewards(run: burnish.Run, step: int) -> list[float]:
    """Return each held-out task's mean reward after `step`, in the order of the tasks."""
    table = run.evaluations(step).group_by("group").aggregate([("reward", "mean")])
    return list(table.sort_by("group")["reward_mean"].to_pylist())


def describe_run(run: burnish.Run) -> list[str]:
    """Return the table's cells for a finished run, between its seed and its time."""
    first, *steps = run.metrics
    before, after = held_out_rewards(run, 0), held_out_rewards(run, len(steps))
    estimates = estimate_mean(before), estimate_mean(after), compare_paired(after, before)
    return [
        *(format_interval(*estimate[:3]) for estimate in estimates),
        *(f"{metrics['val/truncated']:.0%}" for metrics in (first, steps[-1])),
        f"{max(metrics['mismatch/prob_error'] for metrics in steps):.6f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+", help="a recipe, and any overrides")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--plot", metavar="FILE", help="also save the learning curves")
    options = parser.parse_args()
    curves = {}
    print(f"| {COLUMNS} |\n{'|---' * 8}|", flush=True)
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            command = ["train", *options.settings, f"run.seed={seed}", f"run.dir={folder}"]
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", "burnish", *command], check=True, stdout=2)
            seconds = time.perf_counter() - started
            run = burnish.Run(folder)
            cells, curves[f"Seed {seed}"] = describe_run(run), run.metrics
        print(f"| {seed} | {' | '.join(cells)} | {seconds:.0f} |", flush=True)
    if options.plot:
        plot_runs(curves, options.plot)


if __name__ == "__main__":
    main()
