"""Training in float16, with loss scaling."""

import logging
from dataclasses import replace

import pytest
import torch

from burnish import UserError
from burnish.checks.parity import check_float16_range
from burnish.config.schema import ModelConfig
from burnish.learner.loss_scaling import ScaleBackoff
from burnish.model import frozen
from tests.learner.test_learner import GRPO, make_examples
from tests.learner.test_lora import adapted
from tests.support import parts, stock
from tests.support.gradient import ONE_SGD_STEP


@pytest.mark.parametrize(("weight", "advantage"), [(1e-8, 1), (1, 1e5)], ids=["tiny", "huge"])
def test_a_gradient_outside_the_range_of_float16_is_still_right(caplog, weight, advantage):
    examples = [
        replace(x, signals=x.signals._replace(weight=weight * x.signals.weight))
        for x in make_examples([[10, 11], [12, 13, 14]], [advantage, -advantage])
    ]
    steps = []
    for dtype in (torch.float16, torch.float32):
        network = replace(parts.make_network(initializer_range=0.05), dtype=dtype)
        before = stock.flat(network.module.parameters())
        with caplog.at_level(logging.INFO, "burnish"):
            parts.make_learner(network).update(examples, GRPO, lr=1 / (weight * advantage))
        steps.append(before - stock.flat(network.module.parameters()))
    assert stock.distance(*steps) < 0.005
    assert ("lower loss scale" in caplog.text) == (advantage > 1)


def test_a_lowered_loss_scale_rises_after_100_finite_steps():
    backoff, indices = ScaleBackoff(), []
    for overflows, finite_steps in [(9, 0), (0, 99), (0, 1), (0, 99), (1, 99), (0, 1), (0, 900)]:
        for overflowed in [True] * overflows + [False] * finite_steps:
            backoff.update(overflowed)
        indices.append(backoff.index)
    assert indices == [3, 3, 2, 2, 3, 2, 0]


def test_a_model_whose_activations_overflow_is_refused():
    network = replace(parts.make_network(), dtype=torch.float16)
    check_float16_range(network)
    network.module.model.layers[0].mlp.down_proj.weight.data *= 1e5
    with pytest.raises(UserError, match=r"overflow float16\. Set model\.dtype=float32"):
        check_float16_range(network)


def test_a_lora_base_is_held_in_float16_but_exported_unrounded(train, tiny_model):
    base = str(tiny_model())
    held = frozen.load(ModelConfig(name=base), torch.device("cpu"), torch.float16)
    assert held.model.layers[0].mlp.up_proj.stored.dtype == torch.float16
    run = train({"model": base, "model.dtype": "float16", "model.lora.rank": 2, "train.steps": 1})
    expected = adapted(base, run.dir / "checkpoints/step-000001").merge_and_unload()
    assert run.metrics[1]["grad_norm"] > 0
    assert torch.equal(stock.weights(run.model_dir), stock.flat(expected.parameters()))


@pytest.mark.ranks
def test_ranks_share_one_loss_scale(train, tiny_model):
    """The three groups are divided two to one."""
    model = tiny_model(initializer_range=0.05)
    settings = {"model.dtype": "float16", "rollout.prompts_per_step": 3}
    run = train(settings, model=model, parallel=2, train=ONE_SGD_STEP)
    before = stock.load(model)
    expected = stock.gradient(before, stock.grpo_loss(before, stock.rollouts(run.dir, 1)))
    taken = stock.flat(before.parameters()) - stock.weights(run.model_dir)
    assert stock.distance(taken, expected) < 0.005
