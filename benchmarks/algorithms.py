"""Compare GRPO, DAPO, RLOO and PPO on the quick start's task. Prints a table and saves a plot.

python -m benchmarks.algorithms docs/images/algorithms.svg
"""

import argparse
import tempfile
from typing import Any

import burnish
from benchmarks.plots import Metrics, plot_runs
from benchmarks.processes import in_new_process

SETTINGS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"algorithm.max_rounds": 3},
    "rloo": {},
    "ppo": {"critic.lr": 3e-5},
}
EVAL_EVERY = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("plot", help="the file for the learning curves")
    options = parser.parse_args()
    print("| Algorithm | Held-out before | After | Tokens generated | Seconds in steps |")
    print("|---|---|---|---|---|", flush=True)
    runs = {}
    for name in SETTINGS:
        first, *steps = runs[name.upper()] = in_new_process(train, name)
        tokens, seconds = (sum(m[key] for m in steps) for key in ("tokens/generated", "time/step"))
        scores = f"{first['val/reward']:.0%} | {steps[-1]['val/reward']:.0%}"
        print(f"| `{name}` | {scores} | {tokens:,.0f} | {seconds:.0f} |", flush=True)
    plot_runs(runs, options.plot)


def train(name: str) -> Metrics:
    """Run the quick start with the algorithm `name`, and return its metrics."""
    with tempfile.TemporaryDirectory() as folder:
        saving = {"eval_every": EVAL_EVERY, "save_every": 0, "keep_best": 0}
        run = burnish.train(
            "quickstart", algorithm=name, train=saving, run={"dir": folder}, **SETTINGS[name]
        )
        return run.metrics


if __name__ == "__main__":
    main()
