"""A run's metrics as the page takes them: curves, and where the time went."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from burnish.types import Metrics

MOST_POINTS = 500


class Curve(NamedTuple):
    steps: list[int]
    values: list[float]


def curves(records: Sequence[Metrics]) -> dict[str, Curve]:
    """In a long one, a point is the mean of the steps up to it. What is not finite is left out."""
    found = defaultdict[str, Curve](lambda: Curve([], []))
    for record in records:
        for name, value in record.items():
            if name != "step" and math.isfinite(value):
                found[name].steps.append(int(record["step"]))
                found[name].values.append(value)
    return {name: _thinned(curve) for name, curve in found.items()}


def _thinned(curve: Curve) -> Curve:
    count = min(len(curve.steps), MOST_POINTS)
    edges = np.arange(count + 1) * len(curve.steps) // count
    sizes = np.diff(edges)
    means = np.add.reduceat(np.array(curve.values, float) / sizes.repeat(sizes), edges[:-1])
    return Curve([curve.steps[edge - 1] for edge in edges[1:]], [float(f"{x:.7g}") for x in means])


def seconds(records: Sequence[Metrics]) -> dict[str, float]:
    """By phase. With a lag, the first is only what the learner waited, for samples and grades."""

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
