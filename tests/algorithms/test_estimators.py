"""Advantages and loss weights, against values worked out from each paper's formula."""

import math
from dataclasses import replace

import pytest
import torch

from burnish.algorithms.advantages import Scorers, compute_advantages, overlong_penalty
from burnish.algorithms.correction import mean_importance_weight
from burnish.algorithms.losses import adapt_kl_coef
from burnish.algorithms.objective import make_examples
from burnish.config.algorithm import AlgorithmConfig
from burnish.types import Episode, Grade, Group, Scores
from tests.support.parts import make_algorithm, make_group, make_task, make_trajectory


class Says:
    """A model that gives these numbers for the tokens of each trajectory."""

    def __init__(self, *numbers):
        self.numbers = torch.tensor(numbers)

    def score(self, trajectories):
        return [Scores(self.numbers[: len(t.logprobs)], None) for t in trajectories]


def advantages(groups, name="grpo", scorers=None, **settings):
    algorithm = make_algorithm(name, **settings)
    scored, _ = compute_advantages(
        groups, algorithm, Scorers(**scorers or {}), algorithm.config.kl_coef
    )
    return [item.advantage.tolist() for item in scored]


def of_rewards(rewards, name="grpo", **settings):
    group = make_group([make_trajectory(response=[9])] * len(rewards), rewards)
    return [only for (only,) in advantages([group], name, **settings)]


def sized(*lengths):
    return [make_trajectory(response=[9] * length) for length in lengths]


def near(rows):
    return [pytest.approx(row, abs=1e-4) for row in rows]


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "reinforce_pp"])
@pytest.mark.parametrize("rewards", [[0.1] * 3, [1e9 + 0.1] * 7, [1.0, None], [None, None]])
def test_a_flat_group_has_advantages_of_exactly_zero(name, rewards):
    assert of_rewards(rewards, name) == [0.0] * (len(rewards) - rewards.count(None))


def test_grpo():
    assert of_rewards([1, 0, 1, 0]) == pytest.approx([0.866, -0.866] * 2, abs=1e-4)
    groups = [make_group(sized(1, 1), rewards) for rewards in ([1, 0], [11, 10])]
    assert advantages(groups) == near([[0.7071], [-0.7071]] * 2)


@pytest.mark.parametrize(("by", "factor"), [("mixed_groups", 6 / 2), ("nonzero_rewards", 6 / 3)])
def test_gpg_rescales_for_the_responses_that_have_no_gradient(by, factor):
    groups = [make_group(sized(1, 1), rewards) for rewards in ([1, 0], [1, 1], [0, 0])]
    assert advantages(groups, "gpg", rescale_by=by) == [[factor / 2], [-factor / 2], *[[0]] * 4]


def test_gdpo_normalizes_each_reward_and_then_the_responses():
    """The two rewards' advantages are (-1, 0, 1) and (0.7071, 0, -0.7071), whatever their scale."""
    grades = [
        Grade(0, {"m": m}, scores={"a": a, "b": b}, weights={"b": 3})
        for a, b, m in [(0, 0.01, 0), (100, None, 0), (200, 0, 3)]
    ]
    group = make_group(sized(1, 1, 2), [0] * 3)
    episodes = [replace(x, grade=grade) for x, grade in zip(group.episodes, grades, strict=True)]
    groups, first = [replace(group, episodes=episodes)], -1 + 3 * 0.5**0.5 / (1 + 2**0.5 * 1e-4)
    assert advantages(groups, "gdpo", whiten=False) == near([[first], [0], [-first] * 2])
    assert advantages(groups, "gdpo") == near([[1], [0], [-1] * 2])
    by_metric = advantages(groups, "gdpo", whiten=False, reward_weights={"m": 3**0.5, "a": 1})
    assert by_metric == near([[-2], [-1], [3] * 2])


@pytest.mark.parametrize(
    ("others", "weight", "timed_out", "cap", "expected"),
    [
        ([1, 0], 1, None, True, [2 / 3, -1 / 3, -1 / 3]),
        ([1, 1], 1, None, False, [1 / 3, 1 / 3, -2 / 3]),
        ([-1, -2], 1, 0, True, [2 / 3, -1 / 3, -1 / 3]),
        ([1, 2], -1, 0, True, [2 / 3, -1 / 3, -1 / 3]),
        ([1, 0], 1, 0.5, False, [0.5, -0.5, 0]),
    ],
)
def test_in_gdpo_a_timeout_is_no_better_than_a_wrong_answer(
    others, weight, timed_out, cap, expected
):
    grades = [Grade(x, scores={"a": x}) for x in others]
    grades.append(Grade(0, timed_out=True, scores={"a": timed_out}))
    group = make_group(sized(1, 1, 1), [0] * 3)
    episodes = [replace(x, grade=grade) for x, grade in zip(group.episodes, grades, strict=True)]
    algorithm = make_algorithm("gdpo", whiten=False, scale=False, reward_weights={"a": weight})
    groups = [replace(group, episodes=episodes)]
    scored, _ = compute_advantages(groups, algorithm, Scorers(), 0, cap_timeouts=cap)
    assert [item.advantage.item() for item in scored] == pytest.approx(expected)


def test_whitening_leaves_a_flat_group_without_a_gradient_if_the_mean_is_zero():
    groups = [make_group(sized(1, 1, 1), rewards) for rewards in ([1, 0, 0], [1, 1, 1])]
    assert advantages(groups, whiten=True, whiten_over="responses")[3:] == [[0]] * 3


def test_gpg_does_not_rescale_a_kl_penalty_if_all_groups_are_flat():
    groups, settings = [make_group(sized(1, 2), [1, 1])], {"kl_coef": 1, "kl_in": "reward"}
    scorers = {"learner": Says(-1.0, -1.0), "reference": Says(-2.0, -2.0)}
    assert advantages(groups, "gpg", scorers, **settings) == [[0.5], [-0.5] * 2]


@pytest.mark.parametrize(("level", "mean"), [("token", (1.5 + 1.5 + 1.8) / 3), ("sequence", 1.75)])
def test_the_mean_importance_weight_is_taken_after_the_cap(level, mean):
    trajectories = [replace(t, logprobs=(math.log(0.1),) * len(t.logprobs)) for t in sized(1, 2)]
    algorithm = make_algorithm("grpo", correction=level, correction_normalize=True)
    scored, _ = compute_advantages([make_group(trajectories, [0, 0])], algorithm, Scorers(), 0)
    policy = Says(math.log(0.15), math.log(0.18))
    assert mean_importance_weight(scored, policy, algorithm.config) == pytest.approx(mean)


def test_dr_grpo_only_centers_and_leaves_out_a_missing_reward():
    assert of_rewards([1, 0, None, 1], "dr_grpo") == pytest.approx([1 / 3, -2 / 3, 1 / 3])


def test_rloo():
    assert of_rewards([1, 0, 0.5, None], "rloo") == pytest.approx([0.75, -0.75, 0])


def test_near_zero_variance_does_not_blow_up():
    assert max(map(abs, of_rewards([0.3, 0.1 + 0.2, 0.3]))) < 1e-9
    rewards = [0.3] * 7 + [0.9]
    assert max(of_rewards(rewards)) == pytest.approx(7 / math.sqrt(8), rel=1e-5)
    assert max(of_rewards(rewards, "rloo")) == pytest.approx(0.6)
    assert max(of_rewards(rewards, leave_one_out=True)) == pytest.approx(math.sqrt(8), rel=1e-5)


def test_reinforce_pp_whitens_discounted_returns_over_the_steps_tokens():
    groups = [make_group(sized(2), [2]), make_group(sized(1), [0])]
    assert advantages(groups, "reinforce_pp", gamma=0.5, whiten=False) == [[1, 2], [0]]
    assert advantages(groups, "reinforce_pp", gamma=0.5) == near([[0, 1], [-1]])


def test_remax_and_a_greedy_response_with_no_reward():
    groups = [replace(make_group(sized(2, 1), [1, 0]), greedy_reward=r) for r in (0.25, None)]
    assert advantages(groups, "remax") == [[0.75, 0.75], [-0.25]]


def test_gae_skips_observations_and_runs_across_a_split():
    whole = replace(
        make_trajectory(response=[9] * 4), logprobs=(-1, -1), observed=frozenset({1, 2})
    )
    settings = {"lam": 0.5, "whiten": False, "scorers": {"critic": Says(0.5, 0.2)}}
    assert advantages([make_group([whole], [1])], "ppo", **settings) == near([[0.1, 0.8]])
    # Values 0.5, 0.2, 0.5 and gamma 0.9: the deltas are -0.32, 0.25 and 0.5.
    split = Group(make_task(), [Episode(sized(2, 1), Grade(1), "stop")])
    assert advantages([split], "ppo", gamma=0.9, **settings) == near([[-0.10625, 0.475, 0.5]])


def test_the_critics_target_is_not_whitened():
    scorers = Scorers(critic=Says(0.5, 0.2))
    (item,), _ = compute_advantages(
        [make_group(sized(2), [1])], make_algorithm("ppo", lam=0.5), scorers, 0
    )
    assert [item.target.tolist(), item.advantage.tolist()] == near([[0.6, 1], [-0.7071, 0.7071]])


def test_distillation_needs_no_reward():
    settings = {"teacher": "t", "scorers": {"teacher": Says(-0.5, -3.0)}}
    assert advantages([make_group(sized(2), [None])], "distill", **settings) == [[0.5, -2]]


@pytest.mark.parametrize(("estimator", "each"), [("auto", 1), ("k2", 0.5), ("k3", math.exp(-1))])
def test_kl_in_the_reward(estimator, each):
    settings = {
        "kl_coef": 0.1,
        "kl_estimator": estimator,
        "scorers": {"reference": Says(-2.0, -2.0)},
    }
    groups, paid = [make_group(sized(2, 1), [1, 1])], 0.1 * each
    assert advantages(groups, "rloo", **settings) == near([[-paid] * 2, [paid]])
    assert advantages(groups, kl_in="reward", **settings) == near([[-paid / 2] * 2, [paid / 2]])
    expected = [[1 - 2 * paid, 1 - paid], [1 - paid]]
    assert advantages(groups, "reinforce_pp", whiten=False, **settings) == near(expected)


def test_the_kl_controller():
    config = AlgorithmConfig(kl_target=0.1, kl_horizon=1000)
    assert [adapt_kl_coef(2, kl, 100, config) for kl in (0.11, 9, 0, math.nan)] == pytest.approx(
        [2.02, 2.04, 1.96, 2]
    )


def test_the_overlong_penalty():
    config = AlgorithmConfig(overlong_buffer=4, overlong_penalty=2)
    assert [overlong_penalty(n, 20, config) for n in (1, 16, 17, 20)] == [0, 0, -0.5, -2]
    assert overlong_penalty(18, 20, AlgorithmConfig(name="dapo")) == -0.5


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token_mean", [1 / 17] * 2),
        ("sequence_mean", [1 / 8, 1 / 12]),
        ("sequence_sum", [1 / 4] * 2),
        ("constant", [1 / 40] * 2),
    ],
)
def test_weights_count_flat_groups_but_not_responses_with_no_reward(aggregation, expected):
    two, three, six = sized(2, 3, 6)
    failed = make_trajectory(response=[9] * 6, logprob=math.nan)
    groups = [make_group([two, failed, three], [1, None, 0]), make_group([six, six], [1, 1])]
    algorithm = make_algorithm(aggregation=aggregation)
    examples = make_examples(
        compute_advantages(groups, algorithm, Scorers(), 0)[0], algorithm, max_tokens=10
    )
    assert [example.trajectories for example in examples] == [[two], [three]]
    assert [e.signals.weight[0].item() for e in examples] == pytest.approx(expected)


def test_a_masked_response_is_in_the_baseline_but_not_in_the_denominator():
    short, long = sized(2, 6)
    group = make_group([short, replace(long, finish="length")], [2, 0])
    algorithm = make_algorithm(scale=False, mask_truncated=True)
    (example,) = make_examples(
        compute_advantages([group], algorithm, Scorers(), 0)[0], algorithm, 6
    )
    assert -(example.signals.weight * example.signals.advantage).sum() == -1
