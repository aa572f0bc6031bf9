"""Retries after running out of memory. A hook that raises simulates the device's limit."""

import logging

import pytest
import torch

from burnish import BurnishError
from burnish.errors import is_out_of_memory
from tests.learner.test_learner import GRPO, make_examples, sgd_step
from tests.support import parts, stock
from tests.support.sampler import ids, make_sampler, requests, sampling

EXAMPLES = make_examples([[10 + n, 20, 30] for n in range(8)], range(-4, 4))


def raise_oom_if(when):
    if when:
        raise torch.OutOfMemoryError


def test_the_cpus_allocation_error_is_recognized_as_oom():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(raised.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def test_an_update_splits_until_it_fits_and_the_gradient_is_the_same(caplog):
    network = parts.make_network()
    # In the backward pass, so that a failed attempt leaves a part of a gradient behind.
    network.module.model.layers[0].mlp.register_full_backward_pre_hook(
        lambda _, grad: raise_oom_if(grad[0].shape[1] > 6)
    )
    before, learner = stock.flat(network.module.parameters()), parts.make_learner(network)
    with caplog.at_level(logging.WARNING):
        update = learner.update(EXAMPLES, GRPO, lr=1.0)
        moved = before - stock.flat(network.module.parameters())
        learner.update(EXAMPLES, GRPO, lr=1.0)
    expected, expected_move = sgd_step(EXAMPLES)
    assert stock.distance(moved, expected_move) < 1e-5
    assert update.metrics == pytest.approx(expected.metrics, rel=1e-5)
    assert [m.partition("Retrying with ")[2] for m in caplog.messages] == [
        "train.micro_batch_tokens=9.",
        "train.micro_batch_tokens=4.",
    ]


def test_scoring_again_keeps_the_accumulated_gradient(caplog):
    network = parts.make_network()
    before, learner = stock.flat(network.module.parameters()), parts.make_learner(network)
    learner.accumulate(EXAMPLES, GRPO, first=True)
    network.module.model.norm.register_forward_pre_hook(
        lambda _, x: raise_oom_if(x[0].shape[1] > 6)
    )
    learner.score([trajectory for example in EXAMPLES for trajectory in example.trajectories])
    assert "Retrying with" in caplog.text
    learner.step(lr=1.0)
    moved = before - stock.flat(network.module.parameters())
    assert stock.distance(moved, sgd_step(EXAMPLES)[1]) < 1e-5


@pytest.mark.parametrize("checkpointing", ["auto", False])
def test_one_sequence_that_does_not_fit_is_recomputed_if_that_is_allowed(checkpointing):
    network = parts.make_network()
    layer = network.module.model.layers[0]
    layer.register_forward_pre_hook(lambda *_: raise_oom_if("forward" not in vars(layer)))
    learner = parts.make_learner(network, checkpointing=checkpointing)
    if checkpointing:
        expected = sgd_step(EXAMPLES)[0].metrics
        assert learner.update(EXAMPLES, GRPO, 1.0).metrics == pytest.approx(expected, rel=1e-5)
    else:
        with pytest.raises(BurnishError, match="even for one sequence"):
            learner.update(EXAMPLES, GRPO, 1.0)
        assert all(parameter.grad is None for parameter in network.module.parameters())


def test_the_sampler_takes_a_smaller_cache_and_samples_the_same_tokens(caplog):
    network, failing_lengths = parts.make_network(), [4]
    network.module.model.norm.register_forward_pre_hook(
        lambda _, x: raise_oom_if(x[0].shape[1] in failing_lengths)
    )
    failing_lengths[:] = range(18, 100)
    groups = make_sampler(network).sample(requests(), sampling())
    assert ids(groups) == ids(make_sampler().sample(requests(), sampling()))
    assert "Retrying with rollout.cache_tokens=" in caplog.text
    failing_lengths[:] = range(100)
    with pytest.raises(BurnishError, match="even for one sequence"):
        make_sampler(network).sample(requests(), sampling())


@pytest.mark.parametrize(("tier", "retries"), [("shared", [256, 128, 64, 32, 16]), ("plain", [])])
def test_the_sampler_retries_one_long_request_only_with_less_memory(tier, retries, caplog):
    network = parts.make_network(tier=tier)
    network.module.model.layers[0].register_forward_pre_hook(lambda *_: raise_oom_if(True))
    with pytest.raises(BurnishError, match="even for one sequence"):
        make_sampler(network, 2000).sample(requests([(7,) * 2000]), sampling(1))
    assert [int(m.rstrip(".").rpartition("=")[2]) for m in caplog.messages] == retries


def test_oom_while_the_weights_change_is_reported_and_not_retried(monkeypatch):
    monkeypatch.setattr(torch.optim.SGD, "step", raise_oom_if)
    with pytest.raises(BurnishError, match="while its weights were changing") as raised:
        sgd_step(EXAMPLES)
    assert type(raised.value) is BurnishError  # after `OutOfMemory` the loop would save them


def test_oom_in_the_users_loss_is_not_blamed_on_it(train, capfd):
    errors = [RuntimeError("DefaultCPUAllocator: can't allocate memory")]

    def loss(logprob, advantage):
        if errors and not logprob.is_leaf:  # The start-up check passes leaf tensors.
            raise errors.pop()
        return -logprob * advantage

    assert train(algorithm={"loss": loss}).metrics[-1]["step"] == 2
    assert "ran out of memory. Retrying" in capfd.readouterr().err
