"""Turns a run's metrics into curves with a bounded number of points."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from burnish.types import Metrics

_MAX_POINTS = 500


class Curve(NamedTuple):
    """The points of one metric's plot.

    Point i is the mean of `counts[i]` consecutive values, and `steps[i]` is the last value's step.
    """

    steps: list[int]
    values: list[float]
    counts: list[int]


def build_curves(records: Sequence[Metrics]) -> dict[str, Curve]:
    """Return each metric's curve. A value that is not finite gets no point."""
    points = defaultdict(list)
    for record in records:
        for name, value in record.items():
            if name != "step" and math.isfinite(value):
                points[name].append((int(record["step"]), value))
    return {name: _average_in_bins(pairs) for name, pairs in points.items()}


def _average_in_bins(points: Sequence[tuple[int, float]]) -> Curve:
    """Average a long series in bins of steps.

    The width is a power of two, so runs of different lengths have points at the same steps.
    """
    width = 1
    while len(points) > _MAX_POINTS and points[-1][0] - points[0][0] > (_MAX_POINTS - 2) * width:
        width *= 2
    curve = Curve([], [], [])
    for _, in_bin in groupby(points, lambda point: math.ceil(point[0] / width)):
        steps, values = zip(*in_bin, strict=True)
        curve.steps.append(steps[-1])
        curve.values.append(float(f"{sum(value / len(values) for value in values):.7g}"))
        curve.counts.append(len(values))
    return curve
