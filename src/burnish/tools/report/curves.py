"""A run's metrics as the page takes them: curves, and where the time went."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from burnish.types import Metrics

MAX_POINTS = 500


class Curve(NamedTuple):
    """One metric's values, and the step of each."""

    steps: list[int]
    values: list[float]


def build_curves(records: Sequence[Metrics]) -> dict[str, Curve]:
    """Build a curve of at most `MAX_POINTS` points for each metric, skipping non-finite values."""
    curves = defaultdict[str, Curve](lambda: Curve([], []))
    for record in records:
        for name, value in record.items():
            if name != "step" and math.isfinite(value):
                curves[name].steps.append(int(record["step"]))
                curves[name].values.append(value)
    return {name: _downsample(curve) for name, curve in curves.items()}


def _downsample(curve: Curve) -> Curve:
    """Average consecutive values into at most `MAX_POINTS` bins, each placed at its last step."""
    count = min(len(curve.steps), MAX_POINTS)
    edges = np.arange(count + 1) * len(curve.steps) // count
    sizes = np.diff(edges)
    means = np.add.reduceat(np.array(curve.values, float) / sizes.repeat(sizes), edges[:-1])
    return Curve([curve.steps[edge - 1] for edge in edges[1:]], [float(f"{x:.7g}") for x in means])


def time_by_phase(records: Sequence[Metrics]) -> dict[str, float]:
    """Sum the run's seconds by phase.

    With asynchronous rollouts, sampling and grading count only while the learner waits for them.
    """

    def total(name: str) -> float:
        return sum(x for record in records if math.isfinite(x := record.get(f"time/{name}", 0)))

    if any("time/learner_idle" in record for record in records):
        phases = {"waiting for samples": total("rollout")}
    elif any("tokens/generated" in record for record in records):
        sending, grading = total("sync"), total("grading")
        phases = {"sampling": total("rollout") - sending - grading}
        phases |= {"sending weights": sending, "waiting for grades": grading}
    else:
        phases = {"reading": total("rollout")}
    phases |= {"updating": total("update"), "evaluating": total("eval")}
    return {name: spent for name, spent in phases.items() if spent > 0}
