"""Values and gradients worked by hand from each paper's formula."""

import math

import pytest
import torch

from burnish.algorithms import losses, offline
from burnish.algorithms.critic import ValueSignals, value_loss
from burnish.algorithms.objective import policy_loss
from burnish.types import ExampleSegments, LossInputs, Scores
from tests.support.parts import make_algorithm

approx = pytest.approx


def worked(ratios, advantages, name="grpo", lengths=None, sampler=None, **settings):
    """The summed loss, its gradient at each log-prob, and the metrics. Each old p is 0.1."""
    logprob = (torch.tensor(ratios) / 10).log().requires_grad_()
    old, ones = torch.full_like(logprob, math.log(0.1)), torch.ones(len(ratios))
    sampled = old if sampler is None else old - torch.tensor(sampler).log()
    algorithm = make_algorithm(name, **settings)
    terms = policy_loss(
        Scores(logprob, 3 * logprob),
        LossInputs(ones, ones * torch.tensor(advantages), sampled, old, old, ones, ones),
        ExampleSegments(lengths or [len(ratios)]),
        algorithm=algorithm,
        on_policy=False,
        kl_coef=algorithm.config.kl_coef,
        tokens=len(ratios),
    )
    terms.loss.backward()
    return terms.loss.item(), logprob.grad.tolist(), {k: v.item() for k, v in terms.metrics.items()}


def test_the_clipped_surrogate():
    loss, grad, metrics = worked([1.5, 0.5, 1.5, 0.5, 1.1], [1, 1, -1, -1, 2], clip_low=0.1)
    assert loss == approx(-1.2 - 0.5 + 1.5 + 0.9 - 2.2)
    assert grad == approx([0, -0.5, 1.5, 0, -2.2])
    assert [metrics[f"clip_fraction{x}"] for x in ("", "/low", "/high")] == approx([0.4, 0.2, 0.2])


def test_dapos_higher_clip_and_dual_clip():
    loss, grad, metrics = worked([1.25, 1.3, 0.7, 9, 12, 1e38], [1, 1, -1, -1, -1, -1], "dapo")
    assert loss == approx(-1.25 - 1.28 + 0.8 + 9 + 10 + 10)
    assert grad == approx([-1.25, 0, 0, 9, 0, 0])
    assert metrics["clip_fraction/dual"] == approx(2 / 6)


def test_gspo_clips_whole_responses_by_their_geometric_mean():
    settings = {"lengths": [2, 2], "clip_high": 0.2}
    loss, grad, metrics = worked([2.42, 0.5, 1, 2.25], [1] * 4, "gspo", **settings)
    assert loss == approx(-2 * 1.1 - 2 * 1.2)
    assert grad == approx([-1.1, -1.1, 0, 0])
    assert metrics["clip_fraction"] == 0.5


def test_cispo_clips_the_weight_and_keeps_the_gradient():
    loss, grad, metrics = worked([0.1, 2, 8], [1, -1, 1], "cispo")
    assert loss == approx(-0.1 * math.log(0.01) + 2 * math.log(0.2) - 5 * math.log(0.8))
    assert grad == approx([-0.1, 2, -5])
    assert metrics["clip_fraction"] == approx(1 / 3)


def test_sapo_gates_each_token_softly():
    """The gradient is -4 s (1 - s) r A, where s = sigmoid(tau (r - 1)). At r = 1 it is PPO's."""
    ratios = [1, 1 + math.log(3), 1 + math.log(3) / 2]  # The sigmoids are 1/2, 3/4 and 3/4.
    loss, grad, _ = worked(ratios, [2, 1, -1], "sapo", tau_neg=2)
    assert loss == approx(-4 * 0.5 * 2 - 4 * 0.75 + 2 * 0.75)
    assert grad == approx([-2, -0.75 * ratios[1], 0.75 * ratios[2]], rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "gradient", "masked"),
    [
        # The probabilities move by 0.1, 0.2, 0.2, -0.09, -0.09 and -0.05.
        ({"clip_low": 0.08}, [-2, 0, 3, 0, -0.1, 0.5], 2),
        ({"dual_clip": 1.5}, [-1.5, 0, 1.5, 0.1, -0.1, 0.5], 1),
        # The binary KLs are 0.0367, 0.1163, 0.1163, 0.1445, 0.1445 and 0.0207.
        ({"loss": "dppo_kl", "clip_low": 0.14, "clip_high": 0.12}, [-2, -3, 3, 0, -0.1, 0.5], 1),
        ({"loss": "dppo_kl", "clip_low": 0.15, "clip_high": 0.036}, [0, 0, 3, 0.1, -0.1, 0.5], 2),
    ],
)
def test_dppo_masks_by_the_divergence_and_not_the_ratio(settings, gradient, masked):
    _, grad, metrics = worked([2, 3, 3, 0.1, 0.1, 0.5], [1, 1, -1, -1, 1, -1], "dppo", **settings)
    assert (grad, metrics["clip_fraction"]) == (approx(gradient), approx(masked / 6))


def test_gmpo_clips_each_token_before_the_geometric_mean():
    ratios = [math.exp(x) for x in (1, -1, 1, -1)]
    loss, grad, metrics = worked(ratios, [1, 1, -1, -1], "gmpo", lengths=[2, 2])
    first, second = math.exp((0.4 - 1) / 2), math.exp((1 - 0.4) / 2)
    assert loss == approx(-2 * first + 2 * second)
    assert grad == approx([0, -first, second, 0])
    assert metrics["clip_fraction"] == 0.5


def test_gpg_has_no_ratio():
    loss, grad, _ = worked([5, 0.1], [2, -1], "gpg")
    assert (loss, grad) == (approx(-2 * math.log(0.5) + math.log(0.01)), [-2, 1])


def test_the_three_estimates_of_kl():
    p, q = torch.tensor([0.5, 0.2]).log(), torch.tensor([0.25, 0.2]).log()
    assert losses.k1(p, q).tolist() == approx([math.log(2), 0])
    assert losses.k2(p, q).tolist() == approx([math.log(2) ** 2 / 2, 0])
    assert losses.k3(p, q).tolist() == approx([0.5 + math.log(2) - 1, 0])


@pytest.mark.parametrize(("estimator", "slope"), [("auto", 0.5), ("k1", 1), ("k2", math.log(2))])
def test_kl_in_the_loss(estimator, slope):
    assert worked([2], [0], kl_coef=0.1, kl_estimator=estimator)[1] == approx([0.1 * slope])


def test_the_entropy_bonus():
    assert worked([1], [0], entropy_coef=0.1)[:2] == (approx(-0.3 * math.log(0.1)), approx([-0.3]))


@pytest.mark.parametrize(
    ("level", "mode", "weights", "capped"),
    [
        ("token", "truncate", [2, 0.4, 1.5, 1.5], 0.25),
        ("token", "mask", [0, 0, 1.5, 1.5], 0.5),
        ("sequence", "truncate", [1.2, 1.2, 2, 2], 0.5),
        ("sequence", "mask", [1.2, 1.2, 0, 0], 0.5),
    ],
)
def test_importance_correction(level, mode, weights, capped):
    settings = {"correction": level, "correction_mode": mode, "sampler": [3, 0.4, 1.5, 1.5]}
    _, grad, metrics = worked([1] * 4, [-1] * 4, lengths=[2, 2], **settings)
    assert (grad, metrics["correction/capped"]) == (approx(weights, rel=1e-5), capped)


@pytest.mark.parametrize(
    ("rejection", "kept"),
    [
        ({"token_k1": 2}, [0, 0, 1, 1]),
        ({"token_k1": [0.3, 2]}, [0, 1, 1, 1]),
        ({"seq_sum_k1": 2}, [1, 1, 0, 0]),  # The products are 1.2 and 2.25.
        ({"seq_mean_k1": 1.4}, [1, 1, 0, 0]),
        ({"seq_mean_k1": 1.6}, [1, 1, 1, 1]),
        ({"token_k2": 0.5}, [0, 1, 1, 1]),  # k2 is 0.603, 0.420, 0.082 and 0.082.
        ({"seq_max_k2": 0.55}, [0, 0, 1, 1]),
        ({"seq_mean_k3": 0.6}, [0, 0, 1, 1]),  # k3 is 0.901, 0.316, 0.095 and 0.095.
        ({"seq_mean_k3": 0.62}, [1, 1, 1, 1]),
        ({"token_k3": 0.5, "seq_sum_k1": 2}, [0, 1, 0, 0]),
    ],
)
def test_a_rejected_token_has_no_loss_and_no_entropy_bonus(rejection, kept):
    settings = {"rejection": rejection, "sampler": [3, 0.4, 1.5, 1.5], "entropy_coef": 0.1}
    _, grad, metrics = worked([1] * 4, [-1] * 4, lengths=[2, 2], **settings)
    assert grad == approx([0.7 * x for x in kept])
    assert metrics["correction/rejected"] == 1 - sum(kept) / 4


def test_in_bypass_mode_corrections_compare_the_current_policy_with_the_sampler():
    settings = {"bypass_mode": True, "correction": "token", "rejection": {"token_k1": 4}}
    assert worked([1.5, 3, 5], [-1] * 3, "gpg", **settings)[1] == approx([1.5, 2, 0])


def test_the_value_loss_and_its_clip():
    values = torch.tensor([0.9, 0.1, -0.5], requires_grad=True)
    signals = ValueSignals(torch.ones(3), torch.ones(3), torch.zeros(3))
    terms = value_loss(Scores(values, None), signals, ExampleSegments([3]), clip=0.2)
    terms.loss.backward()
    assert terms.loss.item() == approx((0.64 + 0.81 + 2.25) / 2)
    assert values.grad.tolist() == approx([0, -0.9, -1.5])
    unclipped = value_loss(Scores(values, None), signals, ExampleSegments([3]), clip=None)
    assert unclipped.loss.item() == approx((0.01 + 0.81 + 2.25) / 2)


def test_the_preference_loss():
    """Against the reference, the first pair's sums are 1 and -2, and the second's 0 and 1."""
    logprob = torch.tensor([-1.0, -1, -3, -1, 0])
    signals = offline.PairSignals(
        torch.tensor([1.0, 1, -1, 1, -1]), torch.tensor([-2.0, -1, -1, -1, -1])
    )
    terms = offline.pair_loss(
        Scores(logprob, None), signals, ExampleSegments([3, 2]), beta=0.5, pairs=2
    )
    assert terms.loss.item() == approx((math.log1p(math.exp(-1.5)) + math.log1p(math.exp(0.5))) / 2)
    assert (terms.metrics["accuracy"], terms.metrics["margin"]) == (0.5, 0.5)
