"""pass@k, majority@k, 95% confidence intervals and paired significance tests.

Each task counts as one observation, because the responses to one task are not independent.
SciPy is slow to import, so only the functions that use it import it.
"""

import math
from collections.abc import Hashable, Sequence
from functools import cache, reduce
from itertools import combinations
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
_MAX_SUBSETS = 1000
_MAX_EXACT_DIFFERENCES = 18


class Estimate(NamedTuple):
    """A mean over tasks, with its 95% confidence interval."""

    mean: float
    low: float | None
    high: float | None
    """`low` and `high` are None if all tasks have the same score, outside [0, 1] and not -1."""
    tasks: int


class Difference(NamedTuple):
    """The mean per-task difference between two models, with its 95% interval and two-sided p-value.

    `better` and `worse` count the tasks on which the first model scored higher and lower.
    """

    mean: float
    low: float | None
    high: float | None
    tasks: int
    better: int
    worse: int
    p_value: float


def pass_at(k: int, passed: int, samples: int) -> float:
    """Estimate pass@k without bias: the chance that any of k samples passes (Chen et al. 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def majority_at(k: int, votes: Sequence[Hashable], passed: Sequence[bool]) -> float:
    """Estimate majority@k: the chance that the most common answer among k samples passes.

    An empty vote is not counted, and a tie is broken at random. The mean is over all subsets of k
    samples, or over a fixed random choice of subsets if there are many. Both are unbiased.
    """
    answers = [vote for vote in dict.fromkeys(votes) if vote]
    if not answers or not any(passed):
        return 0.0
    ballots = np.array([[vote == answer for answer in answers] for vote in votes], float)
    chosen = _subsets(len(votes), k)
    counts, passing = chosen @ ballots, chosen @ (ballots * np.array(passed)[:, None])
    top_count = counts.max(axis=1, keepdims=True)
    leading = counts == top_count
    leading_votes = top_count[:, 0] * leading.sum(1)
    return float(((passing * leading).sum(1) / leading_votes.clip(min=1)).mean())


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Return the mean of per-task scores, with its confidence interval.

    Binary scores get the Wilson interval, and all others Student's t interval. For scores within
    [0, 1], the t interval is computed with an extra score of 0 and an extra score of 1. Without
    them, a few tasks that all score near one end would give an interval that is far too narrow.
    """
    from scipy import stats

    count, mean = len(values), fmean(values)
    if (wrong := _find_binary_low(values)) is not None:
        shares = stats.binomtest(values.count(1), count).proportion_ci(_CONFIDENCE, "wilson")
        low, high = (wrong + (1 - wrong) * float(share) for share in shares)
    elif all(0 <= value <= 1 for value in values):
        low, high = _student_interval([*values, 0, 1])
        low, high = max(low, 0), min(high, 1)
    elif len(set(values)) > 1:
        low, high = _student_interval(values)
    else:
        return Estimate(mean, None, None, count)
    return Estimate(mean, min(low, mean), max(high, mean), count)


def compare_paired(scores: Sequence[float], baseline: Sequence[float]) -> Difference:
    """Compare two models' scores on the same tasks, as `scores` minus `baseline`.

    Binary scores get Agresti and Min's interval, and all others Student's t interval.
    """
    differences = [a - b for a, b in zip(scores, baseline, strict=True)]
    count, mean = len(differences), fmean(differences)
    better, worse = sum(d > 0 for d in differences), sum(d < 0 for d in differences)
    bounds: tuple[float | None, float | None] = (None, None)
    if (wrong := _find_binary_low([*scores, *baseline])) is not None:
        # SciPy has no interval for a difference of paired proportions.
        center, total = (better - worse) / (count + 2), count + 2
        half_width = _Z * math.sqrt(better + worse + 1 - total * center**2) / total
        low, high = max(center - half_width, -1), min(center + half_width, 1)
        bounds = (1 - wrong) * low, (1 - wrong) * high
    elif len(set(differences)) > 1:
        bounds = _student_interval(differences)
    return Difference(mean, *bounds, count, better, worse, _sign_flip_p_value(differences))


def _sign_flip_p_value(differences: Sequence[float]) -> float:
    """Return the two-sided p-value of a sign-flip test on per-task score differences.

    If all have the same magnitude, this is McNemar's exact test. Otherwise it is the exact
    permutation test for a few differences, and the paired t-test for many.
    """
    from scipy import stats

    nonzero = [d for d in differences if d]
    if len({round(abs(d), 12) for d in nonzero}) < 2:
        positive = sum(d > 0 for d in nonzero)
        return float(stats.binomtest(positive, len(nonzero)).pvalue) if nonzero else 1.0
    if len(nonzero) <= _MAX_EXACT_DIFFERENCES:
        # `stats.permutation_test` gives the same value, but is hundreds of times slower.
        sums = reduce(lambda so_far, d: np.r_[so_far + d, so_far - d], nonzero, np.zeros(1))
        return float((abs(sums) >= abs(sum(nonzero)) - 1e-9 * sum(map(abs, nonzero))).mean())
    t = abs(fmean(differences)) / stdev(differences) * math.sqrt(len(differences))
    return float(2 * stats.t.sf(t, len(differences) - 1))


def _find_binary_low(values: Sequence[float]) -> int | None:
    """Return the score of a wrong response if the scores are binary, and otherwise None.

    It is 0 if every score is 0 or 1, and -1 if every score is -1 or 1.
    """
    return next((wrong for wrong in (0, -1) if set(values) <= {wrong, 1}), None)


def _student_interval(values: Sequence[float]) -> tuple[float, float]:
    from scipy import stats

    quantile = float(stats.t.ppf((1 + _CONFIDENCE) / 2, len(values) - 1))
    half_width = quantile * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half_width, fmean(values) + half_width


@cache
def _subsets(samples: int, k: int) -> NDArray[np.float64]:
    """Return subsets of k samples as a 0/1 matrix [subsets, samples], with k ones in each row."""
    if math.comb(samples, k) <= _MAX_SUBSETS:
        every = combinations(range(samples), k)
        return np.array([[n in subset for n in range(samples)] for subset in every], float)
    first = np.tile(np.arange(samples) < k, (_MAX_SUBSETS, 1))
    return np.random.default_rng(0).permuted(first, axis=1).astype(float)
