"""Estimates and their 95% intervals. The task is the unit: its responses are not independent."""

import math
from collections.abc import Hashable, Sequence
from functools import cache, reduce
from itertools import accumulate, combinations
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + _LEVEL) / 2)
_MOST_SUBSETS = 1000
_MOST_COUNTED = 18


class Estimate(NamedTuple):
    mean: float
    low: float | None
    high: float | None
    """None where the values show no spread to go by."""
    tasks: int


class Difference(NamedTuple):
    mean: float
    low: float | None
    high: float | None
    tasks: int
    better: int
    worse: int
    p_value: float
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
    """Wilson's interval if each value is right or wrong, and else Student's.

    Shares get a task of 0 and one of 1 more for theirs. Near either end, a few tasks would
    otherwise seem to leave no doubt.
    """
    count, mean = len(values), fmean(values)
    if (wrong := _wrong_score(values)) is not None:
        right = values.count(1)
        spread = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
        shares = ((right + _Z**2 / 2 + x) / (count + _Z**2) for x in (-spread, spread))
        low, high = (wrong + (1 - wrong) * min(max(share, 0), 1) for share in shares)
    elif all(0 <= value <= 1 for value in values):
        low, high = _student_interval([*values, 0, 1])
        low, high = max(low, 0), min(high, 1)
    elif len(set(values)) > 1:
        low, high = _student_interval(values)
    else:
        return Estimate(mean, None, None, count)
    return Estimate(mean, min(low, mean), max(high, mean), count)


def paired(ours: Sequence[float], theirs: Sequence[float]) -> Difference:
    """Agresti and Min's interval if each score is right or wrong, and else Student's."""
    gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
    count, mean = len(gaps), fmean(gaps)
    better, worse = sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)
    bounds: tuple[float | None, float | None] = (None, None)
    if (wrong := _wrong_score([*ours, *theirs])) is not None:
        centre, total = (better - worse) / (count + 2), count + 2
        spread = _Z * math.sqrt(better + worse + 1 - total * centre**2) / total
        bounds = (1 - wrong) * max(centre - spread, -1), (1 - wrong) * min(centre + spread, 1)
    elif len(set(gaps)) > 1:
        bounds = _student_interval(gaps)
    return Difference(mean, *bounds, count, better, worse, _chance(gaps))


def _chance(gaps: Sequence[float]) -> float:
    """That of so large a sum, if each gap's sign were a toss of a coin. For gaps of one size this
    is McNemar's exact test. For many of several sizes, the paired t-test stands in."""
    moved = [gap for gap in gaps if gap]
    if len({round(abs(gap), 12) for gap in moved}) < 2:
        fewer = min(sum(gap > 0 for gap in moved), sum(gap < 0 for gap in moved))
        ways = accumulate(range(fewer), lambda c, n: c * (len(moved) - n) // (n + 1), initial=1)
        return min(1.0, 2 * sum(ways) / 2 ** len(moved))
    if len(moved) <= _MOST_COUNTED:
        sums = reduce(lambda so_far, gap: np.r_[so_far + gap, so_far - gap], moved, np.zeros(1))
        return float((abs(sums) >= abs(sum(moved)) - 1e-9 * sum(map(abs, moved))).mean())
    return _student(len(gaps) - 1).beyond(abs(fmean(gaps)) / stdev(gaps) * math.sqrt(len(gaps)))


def _wrong_score(values: Sequence[float]) -> int | None:
    """If each is 1 for right, or else 0; or else -1."""
    return next((wrong for wrong in (0, -1) if set(values) <= {wrong, 1}), None)


def _student_interval(values: Sequence[float]) -> tuple[float, float]:
    spread = _student(len(values) - 1).quantile * stdev(values) / math.sqrt(len(values))
    return fmean(values) - spread, fmean(values) + spread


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
