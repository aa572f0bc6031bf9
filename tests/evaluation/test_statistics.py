"""Tests the statistics against worked examples, published tables and exhaustive enumeration."""

from collections import Counter
from itertools import combinations, product
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.tools.evaluation.statistics import compare_paired, estimate_mean, majority_at, pass_at


def test_pass_at_k_is_unbiased():
    """Over every outcome of 5 samples that each pass with 0.3, its mean is 1 - 0.7^k."""
    outcomes = [sum(each) for each in product((0, 1), repeat=5)]
    for k in (1, 2, 5):
        mean = sum(0.3**c * 0.7 ** (5 - c) * pass_at(k, c, 5) for c in outcomes)
        assert mean == pytest.approx(1 - 0.7**k)


def counted_majority(k, votes):
    def of(some):
        counts = Counter(filter(None, some))
        leaders = [vote for vote in counts if counts[vote] == max(counts.values())]
        return fmean(vote == "a" for vote in leaders) if leaders else 0

    return fmean(map(of, combinations(votes, k)))


@given(st.lists(st.sampled_from(["a", "b", "c", ""]), min_size=1, max_size=8), st.integers(1, 8))
def test_majority_at_k_is_the_mean_over_all_subsets(votes, k):
    k, passed = min(k, len(votes)), [vote == "a" for vote in votes]
    assert majority_at(k, votes, passed) == pytest.approx(counted_majority(k, votes))


def test_majority_at_k_from_random_subsets_is_near_the_exact_value():
    votes = list("aaaaaabbbbbccddd")
    found = majority_at(8, votes, [vote == "a" for vote in votes])
    assert found == pytest.approx(counted_majority(8, votes), abs=0.04)


@pytest.mark.parametrize(
    ("right", "tasks", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611)],
)
def test_wilsons_interval(right, tasks, low, high):
    found = estimate_mean([1] * right + [0] * (tasks - right))
    assert found == pytest.approx((right / tasks, low, high, tasks), abs=1e-4)


@pytest.mark.parametrize(("tasks", "t"), [(2, 12.706), (6, 2.571), (30, 2.045), (100_000, 1.960)])
def test_students_interval(tasks, t):
    found = estimate_mean([2, 4] * (tasks // 2))
    assert (found.high - found.mean) * (tasks - 1) ** 0.5 == pytest.approx(t, abs=1e-3)


def test_interval_coverage_with_correlated_samples():
    rng = np.random.default_rng(0)
    trials = [rng.binomial(8, rng.beta(0.6, 1.4, 100)) / 8 for _ in range(200)]
    covered = [x.low < 0.3 < x.high for x in map(estimate_mean, map(list, trials))]
    assert 0.91 < fmean(covered) < 0.99


def test_mcnemars_test():
    """9 against 1: twice (1 + 10) / 2^10."""
    found = compare_paired([1] * 9 + [0] + [1] * 30, [0] * 9 + [1] + [1] * 30)
    assert (found.mean, found.better, found.worse, found.p_value) == (0.2, 9, 1, 22 / 1024)
    assert 0 < found.low < 0.2 < found.high


def test_the_paired_t_test():
    """Student's (1908) hours of sleep: the interval is 0.70 to 2.46."""
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    found = compare_paired(second, first)
    assert found[:3] == pytest.approx((1.58, 0.7001, 2.4599), abs=1e-4)
    assert found.p_value == 2 / 2**9  # nine gaps, all of one sign
    gaps = np.arange(20) - 9.5
    gaps += 2.093 * gaps.std(ddof=1) / 20**0.5  # the table's 5% point, at 19 degrees
    assert compare_paired(list(gaps), [0] * 20).p_value == pytest.approx(0.05, abs=1e-4)


def test_constant_and_nearly_constant_scores():
    assert estimate_mean([5, 5]) == (5, None, None, 2)
    assert estimate_mean([1] * 28 + [0.75] * 2).low < 0.9
    assert compare_paired([0.5] * 3, [0.25] * 3) == (0.25, None, None, 3, 3, 0, 0.25)
    assert compare_paired([0.5, 2], [0.5, 2]).p_value == compare_paired([0, 1], [0, 1]).p_value == 1


def test_scoring_wrong_answers_minus_one_gives_the_same_statistics():
    ours, theirs = [1] * 5 + [0] * 25, [1] + [0] * 29
    signed = [[2 * x - 1 for x in scores] for scores in (ours, theirs)]
    assert compare_paired(*signed).p_value == compare_paired(ours, theirs).p_value == 0.125
    assert estimate_mean(signed[1]).low == pytest.approx(2 * estimate_mean(theirs).low - 1)
