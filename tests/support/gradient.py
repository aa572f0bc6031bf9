"""Holding a run's one SGD step to a gradient."""

import pytest

from tests.support import stock

TOLERANCE = 1e-4
ONE_SGD_STEP = {"steps": 1, "optimizer": "sgd", "lr": 1.0, "max_grad_norm": None}


def assert_step_is_stock(model, run, **distribution):
    before = stock.load(model)
    loss = stock.grpo_loss(before, stock.rollouts(run.dir, 1), **distribution)
    expected = stock.gradient(before, loss)
    taken = stock.flat(before.parameters()) - stock.weights(run.model_dir)
    assert stock.distance(taken, expected) < TOLERANCE
    # Tensor by tensor as well, or a small one such as the sinks could be wrong unseen.
    sizes = [parameter.numel() for parameter in before.parameters()]
    for ours, theirs in zip(taken.split(sizes), expected.split(sizes), strict=True):
        assert (ours - theirs).norm() < TOLERANCE * theirs.norm() + 1e-6 * expected.norm()
    metrics = run.metrics[1]
    assert metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=TOLERANCE)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["mismatch/prob_error"] < 1.001
