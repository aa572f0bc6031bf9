"""Draws learning curves for the manual."""

import matplotlib.pyplot as plt

Metrics = list[dict[str, float]]
_TITLES = {"reward/mean": "Reward in training", "val/reward": "Held-out accuracy, greedy"}


def plot_runs(runs: dict[str, Metrics], file: str) -> None:
    """Save the training reward and the held-out accuracy of up to four runs, by their labels."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for panel, (key, title) in zip(panels, _TITLES.items(), strict=True):
        for (label, metrics), marker in zip(runs.items(), "os^D", strict=False):
            points = [(m["step"], m[key]) for m in metrics if key in m]
            line = "-" if len(points) > 2 else ":"  # Two points are not a measured curve.
            panel.plot(*zip(*points, strict=True), marker + line, markersize=4, label=label)
        panel.set(title=title, xlabel="Step", ylim=(0, 1))
        panel.grid(alpha=0.3)
    panels[0].legend()
    figure.savefig(file, metadata={"Date": None} if file.endswith(".svg") else None)
