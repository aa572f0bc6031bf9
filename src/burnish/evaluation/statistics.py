"""Estimates and their 95% intervals. The task is the unit: its responses are not independent."""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import combinations
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + _LEVEL) / 2)
_MOST_SUBSETS = 1000


class Estimate(NamedTuple):
    mean: float
    low: float | None
    high: float | None
    """None where one task cannot give an interval."""
    tasks: int


class Difference(NamedTuple):
    mean: float
    low: float | None
    high: float | None
    tasks: int
    better: int
    worse: int
    p_value: float | None
    """Two-sided."""


def pass_at(k: int, passed: int, samples: int) -> float:
    """The chance that k of the samples hold one that passed (Chen et al. 2021). It is unbiased."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def majority_at(k: int, votes: Sequence[Hashable], passed: Sequence[bool]) -> float:
    """The chance that the commonest answer among k of the samples passes.

    An empty vote is none, and a tie is broken at random. The mean is over all sets of k samples, or
    over a fixed random choice of them: it is unbiased either way.
    """
    answers = [vote for vote in dict.fromkeys(votes) if vote]
    if not answers or not any(passed):
        return 0.0
    ballots = np.array([[vote == answer for answer in answers] for vote in votes], float)
    chosen = _subsets(len(votes), k)
    counts, passing = chosen @ ballots, chosen @ (ballots * np.array(passed)[:, None])
    most = counts.max(axis=1, keepdims=True)
    leading = counts == most
    return float(((passing * leading).sum(1) / (most[:, 0] * leading.sum(1)).clip(min=1)).mean())


def estimate(values: Sequence[float]) -> Estimate:
    """Wilson's interval if each value is 0 or 1. Else Student's, within 0 and 1 if they all are."""
    count, mean = len(values), fmean(values)
    if set(values) <= {0, 1}:
        spread = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4)
        low, high = ((count * mean + _Z**2 / 2 + x) / (count + _Z**2) for x in (-spread, spread))
    elif count < 2:
        return Estimate(mean, None, None, count)
    else:
        spread = _student(count - 1).quantile * stdev(values) / math.sqrt(count)
        low, high = mean - spread, mean + spread
    if all(0 <= value <= 1 for value in values):
        low, high = min(max(low, 0), mean), max(min(high, 1), mean)
    return Estimate(mean, low, high, count)


def paired(ours: Sequence[float], theirs: Sequence[float]) -> Difference:
    """If each score is 0 or 1, McNemar's exact test with Agresti and Min's interval. Else the
    paired t-test with its interval."""
    gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
    count, mean = len(gaps), fmean(gaps)
    better, worse = sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)
    if {*ours, *theirs} <= {0, 1}:
        centre, total = (better - worse) / (count + 2), count + 2
        spread = _Z * math.sqrt(better + worse + 1 - total * centre**2) / total
        tail = sum(math.comb(better + worse, n) for n in range(min(better, worse) + 1))
        low, high = max(centre - spread, -1), min(centre + spread, 1)
        p_value = min(1.0, 2 * tail / 2 ** (better + worse))
    elif count < 2:
        return Difference(mean, None, None, count, better, worse, None)
    else:
        student, error = _student(count - 1), stdev(gaps) / math.sqrt(count)
        low, high = mean - student.quantile * error, mean + student.quantile * error
        p_value = student.beyond(abs(mean) / error) if error else float(not mean)
    return Difference(mean, low, high, count, better, worse, p_value)


class _Student(NamedTuple):
    """P(|T| > t), at values of t that rise."""

    t: NDArray[np.float64]
    tail: NDArray[np.float64]

    @property
    def quantile(self) -> float:
        return float(np.interp(_LEVEL - 1, -self.tail, self.t))

    def beyond(self, t: float) -> float:
        return float(np.interp(t, self.t, self.tail))


def _student(freedom: int) -> _Student:
    """With t = sqrt(freedom) tan(a), the density of a goes as cos(a)^(freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, 200_001)
    masses = np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)
    tail = np.cumsum(masses[::-1])[::-1]
    return _Student(math.sqrt(freedom) * np.tan(edges[:-1]), tail / tail[0])


@cache
def _subsets(samples: int, k: int) -> NDArray[np.float64]:
    """[subsets, samples], with k ones in each row."""
    if math.comb(samples, k) <= _MOST_SUBSETS:
        every = combinations(range(samples), k)
        return np.array([[n in subset for n in range(samples)] for subset in every], float)
    first = np.tile(np.arange(samples) < k, (_MOST_SUBSETS, 1))
    return np.random.default_rng(0).permuted(first, axis=1).astype(float)
