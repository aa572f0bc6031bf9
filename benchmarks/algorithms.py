"""Compare GRPO, DAPO, RLOO and PPO on the quick start's task. Prints a table and saves a plot.

python -m benchmarks.algorithms docs/images/algorithms.svg
"""

import sys
import tempfile
from typing import Any

import matplotlib.pyplot as plt

import burnish
from benchmarks.processes import in_new_process

SETTINGS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"algorithm.max_rounds": 3},
    "rloo": {},
    "ppo": {"critic.lr": 3e-5},
}
EVAL_EVERY = 2

Metrics = list[dict[str, float]]


def main() -> None:
    print("| Algorithm | Held-out before | After | Tokens generated | Seconds in steps |")
    print("|---|---|---|---|---|", flush=True)
    runs = {}
    for name in SETTINGS:
        first, *steps = runs[name] = in_new_process(train, name)
        tokens, seconds = (sum(m[key] for m in steps) for key in ("tokens/generated", "time/step"))
        scores = f"{first['val/reward']:.0%} | {steps[-1]['val/reward']:.0%}"
        print(f"| `{name}` | {scores} | {tokens:,.0f} | {seconds:.0f} |", flush=True)
    plot(runs, sys.argv[1])


def train(name: str) -> Metrics:
    """Run the quick start with the algorithm `name`, and return its metrics."""
    with tempfile.TemporaryDirectory() as folder:
        saving = {"eval_every": EVAL_EVERY, "save_every": 0, "keep_best": 0}
        run = burnish.train(
            "quickstart", algorithm=name, train=saving, run={"dir": folder}, **SETTINGS[name]
        )
        return run.metrics


def plot(runs: dict[str, Metrics], file: str) -> None:
    """Save each run's training reward and held-out accuracy as a figure."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    titles = {"reward/mean": "Reward in training", "val/reward": "Held-out accuracy, greedy"}
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        for (name, metrics), marker in zip(runs.items(), "os^D", strict=True):
            points = [(m["step"], m[key]) for m in metrics if key in m]
            panel.plot(*zip(*points, strict=True), marker=marker, markersize=4, label=name.upper())
        panel.set(title=title, xlabel="Step", ylim=(0, 1))
        panel.grid(alpha=0.3)
    panels[0].legend()
    figure.savefig(file, metadata={"Date": None} if file.endswith(".svg") else None)


if __name__ == "__main__":
    main()
