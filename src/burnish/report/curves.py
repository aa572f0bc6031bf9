"""A run's metrics as the page takes them: curves, where the time went, and a verdict."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from burnish.telemetry.symptoms import chance_gap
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


def verdict(records: Sequence[Metrics]) -> str:
    """Whether it is learning, as far as the metrics can tell."""
    scored, losses, rewarded = (
        [record for record in records if math.isfinite(record.get(name, math.nan))]
        for name in ("val/reward", "val/loss", "reward/mean")
    )
    if len(scored) > 1:
        first, last = scored[0], scored[-1]
        gain = last["val/reward"] - first["val/reward"]
        change = (
            f"from {first['val/reward']:.3g} to {last['val/reward']:.3g} by step {last['step']}"
        )
        if abs(gain) <= chance_gap(first, last):
            return f"No clear change: the held-out score went {change}, which is within its noise."
        opening = "It is learning" if gain > 0 else "It is getting worse"
        return f"{opening}: the held-out score went {change}."
    if len(losses) > 1:
        before, after = losses[0]["val/loss"], losses[-1]["val/loss"]
        return (
            f"The held-out loss went from {before:.3g} to {after:.3g} by step {losses[-1]['step']}."
        )
    if len(rewarded) > 1:
        fifth = max(1, len(rewarded) // 5)
        early, late = (
            fmean(r["reward/mean"] for r in x) for x in (rewarded[:fifth], rewarded[-fifth:])
        )
        return (
            f"The training reward went from {early:.3g} to {late:.3g}. It takes two evaluations to "
            "say whether that carries over to held-out tasks."
        )
    return "There are too few rewards or evaluations to tell whether it is learning."
