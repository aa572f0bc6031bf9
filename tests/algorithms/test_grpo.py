import math

import pytest
import torch

from burnish.algorithms.advantages import group_advantages
from burnish.algorithms.examples import make_examples
from burnish.algorithms.losses import kl_k3, policy_loss
from burnish.algorithms.schedule import learning_rate
from burnish.config.schema import AlgorithmConfig, TrainConfig
from burnish.types import Scores, Signals
from tests.support.parts import make_group, make_trajectory


@pytest.mark.parametrize("rewards", [[0.1] * 3, [1e9 + 0.1] * 7, [1.0, None], [None, None]])
def test_a_flat_group_has_advantages_of_exactly_zero(rewards):
    assert group_advantages(rewards) == [0.0] * len(rewards)


def test_the_sample_std_scales():
    assert group_advantages([1, 0, 1, 0]) == pytest.approx([0.866, -0.866] * 2, abs=1e-4)


def test_near_zero_variance_does_not_blow_up():
    assert max(map(abs, group_advantages([0.3, 0.1 + 0.2, 0.3]))) < 1e-9
    assert max(group_advantages([0.3] * 7 + [0.9])) == pytest.approx(7 / math.sqrt(8), rel=1e-5)


def test_a_missing_reward_is_left_out_of_the_baseline():
    centred = [a * (math.sqrt(1 / 3) + 1e-6) for a in group_advantages([1, 0, None, 1])]
    assert centred == pytest.approx([1 / 3, -2 / 3, 0, 1 / 3])


def test_groups_of_one_prompt_are_still_apart():
    same = [make_trajectory()] * 2
    examples = make_examples([make_group(same, [1, 0]), make_group(same, [11, 10])], None)
    assert [e.signals.advantage[0].item() for e in examples] == pytest.approx(
        [0.7071, -0.7071] * 2, abs=1e-4
    )


def test_weights_count_flat_groups_but_not_responses_with_no_reward():
    two, three, six = (make_trajectory(response=[9] * n) for n in (2, 3, 6))
    failed = make_trajectory(response=[9] * 6, logprob=math.nan)
    groups = [make_group([two, failed, three], [1, None, 0]), make_group([six, six], [1, 1])]
    examples = make_examples(groups, None)
    assert [example.trajectory for example in examples] == [two, three]
    assert torch.cat([e.signals.weight for e in examples]).tolist() == pytest.approx([1 / 17] * 5)
    assert make_examples([make_group([two, six], [None, None])], None) == []


def test_the_clipped_surrogate_and_where_it_cuts_the_gradient():
    logprob = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.1]).log().requires_grad_()
    zeros = torch.zeros(5)
    signals = Signals(torch.full((5,), 0.2), torch.tensor([1.0, 1, -1, -1, 2]), zeros, zeros)
    config = AlgorithmConfig(clip_low=0.1, clip_high=0.28)
    terms = policy_loss(Scores(logprob, zeros), signals, config=config, fresh=False)
    terms.loss.backward()
    assert terms.loss.item() == pytest.approx((-1.28 - 0.5 + 1.5 + 0.9 - 2.2) / 5)
    assert (5 * logprob.grad).tolist() == pytest.approx([0, -0.5, 1.5, 0, -2.2])
    assert terms.metrics["clip_fraction"].item() == pytest.approx(0.4)


def test_k3():
    value = kl_k3(torch.tensor([0.5, 0.2]).log(), torch.tensor([0.25, 0.2]).log())
    assert value.tolist() == pytest.approx([0.5 + math.log(2) - 1, 0])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup_steps": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "min_lr_ratio": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"schedule": "cosine", "warmup_steps": 1}, [1, 1, 0.75, 0.25]),
        ({"schedule": "cosine", "warmup_steps": 4}, [0.25, 0.5, 0.75, 1]),
    ],
)
def test_schedules(settings, expected):
    config = TrainConfig(steps=4, lr=1, **settings)
    assert [learning_rate(config, step) for step in range(1, 5)] == pytest.approx(expected)
