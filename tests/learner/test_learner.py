"""`TorchLearner.update`: gradient accumulation, the optimizer step and micro-batch packing."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from burnish.algorithms.objective import policy_loss
from burnish.checks.parity import choose_tier
from burnish.config.load import load_config
from burnish.config.schema import ModelConfig
from burnish.learner.scorer import pack, split
from burnish.memory.accounting import ParameterCounts
from burnish.memory.token_budget import MicroBatchBudget, TokenBudget
from burnish.model.loading import load_module
from burnish.types import Example, LossInputs
from tests.support import parts, stock, tiny

GRPO = partial(policy_loss, algorithm=parts.make_algorithm(), on_policy=True, kl_coef=0, tokens=1)


def make_examples(responses, advantages, prompt=(7, 8, 9)):
    weight = 1 / sum(map(len, responses))
    return [
        Example(
            [parts.make_trajectory(prompt, response)],
            LossInputs(
                *(
                    torch.full((len(response),), x)
                    for x in (weight, float(advantage), -1.0, -1.0, -1.0, 0.0, weight)
                )
            ),
        )
        for response, advantage in zip(responses, advantages, strict=True)
    ]


def sgd_step(examples, **settings):
    network = parts.make_network()
    before = stock.flat(network.module.parameters())
    update = parts.make_learner(network, **settings).update(examples, GRPO, lr=1.0)
    return update, before - stock.flat(network.module.parameters())


def test_the_loss_is_a_token_mean_not_a_mean_of_means():
    examples = make_examples([[10], [11, 12, 13]], [1, -1])
    (one, together), (two, apart) = (sgd_step(examples, micro_batch_tokens=n) for n in (100, 1))
    assert one.metrics["loss"] == two.metrics["loss"] == 0.5
    assert stock.distance(apart, together) < 1e-5


def test_accumulation_does_not_scale_the_gradient():
    examples = make_examples([[10 + n, 20, 30] for n in range(8)], range(-4, 4))
    trajectories = [example.trajectories for example in examples]
    assert [len(split(trajectories, budget, share=True)) for budget in (19, 11, 7)] == [1, 2, 4]
    norms = [sgd_step(examples, micro_batch_tokens=n)[0].metrics["grad_norm"] for n in (19, 11, 7)]
    assert norms == pytest.approx([norms[0]] * 3, rel=1e-5)


def test_nothing_to_train_on_gives_no_loss_and_no_gradient():
    update, moved = sgd_step([])
    assert update.metrics == {"loss": 0, "grad_norm": 0}
    assert not moved.any()


def test_dropping_a_zero_advantage_group_does_not_change_the_step():
    results = []
    for flat in ([], make_examples([[10], [11]], [0, 0])):
        network = parts.make_network()
        learner = parts.make_learner(network, optimizer="adamw")
        learner.update(make_examples([[10], [11]], [1, -1]), GRPO, 1e-3)
        learner.update(flat, GRPO, 1e-3)
        results.append(stock.flat(network.module.parameters()))
    assert torch.equal(*results)


def test_eos_is_trained_and_attended_to_when_it_is_also_the_pad_token():
    prompt, response = (7, tiny.END, 9), (5, 6, tiny.END)
    update, moved = sgd_step(make_examples([response], [1], prompt))
    model = tiny.make_module()
    assert len(update.scores[0].logprob) == 3
    assert (
        stock.distance(
            moved, stock.gradient(model, -stock.logprobs(model, prompt, response).mean())
        )
        < 1e-5
    )


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_gradient_that_is_not_finite_reaches_neither_weights_nor_moments(poison, max_grad_norm):
    good, results = make_examples([[10], [11]], [1, -1]), []
    for batches in ([good, good], [good, make_examples([[10], [11]], [1, poison]), good]):
        network = parts.make_network()
        learner = parts.make_learner(network, optimizer="adamw", max_grad_norm=max_grad_norm)
        applied = [learner.update(examples, GRPO, 1e-3).applied for examples in batches]
        assert applied == [examples is good for examples in batches]
        results.append(stock.flat(network.module.parameters()))
    assert torch.equal(*results)


def test_small_updates_to_a_bfloat16_checkpoint_add_up_across_a_restore(tmp_path):
    tiny.make_module().to(torch.bfloat16).save_pretrained(tmp_path / "model")

    def fifty_steps(restore):
        module = load_module(ModelConfig(name=str(tmp_path / "model")), torch.device("cpu"))
        learner = parts.make_learner(choose_tier(module, "auto", 64), optimizer="adamw")
        if restore:
            learner.restore(tmp_path / "half")
        for _ in range(50):
            module.model.norm.weight.grad = torch.ones(32)
            learner.update([], GRPO, 1e-6)
        learner.save(tmp_path / ("whole" if restore else "half"))

    fifty_steps(restore=False)
    fifty_steps(restore=True)
    weight = load_file(tmp_path / "whole/model.safetensors")["model.norm.weight"]
    assert weight.tolist() == pytest.approx([0.9999] * 32, abs=5e-6)


def test_adamw_with_preallocated_state_matches_pytorch():
    examples, network, model = (
        make_examples([[10, 11]], [1]),
        parts.make_network(),
        tiny.make_module(),
    )
    learner = parts.make_learner(network, optimizer="adamw", eps=1e-3)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3, weight_decay=0)
    before = stock.flat(model.parameters())
    for _ in range(3):
        learner.update(examples, GRPO, 1e-3)
        optimizer.zero_grad()
        (-stock.logprobs(model, (7, 8, 9), (10, 11)).mean()).backward()
        optimizer.step()
    ours, theirs = (stock.flat(module.parameters()) - before for module in (network.module, model))
    assert stock.distance(ours, theirs) < 1e-4


def test_weight_decay_skips_norm_weights():
    network = parts.make_network()
    matrix = network.module.lm_head.weight.detach().clone()
    parts.make_learner(network, optimizer="adamw", weight_decay=0.5).update([], GRPO, 0.1)
    torch.testing.assert_close(network.module.lm_head.weight, 0.95 * matrix)
    assert (network.module.model.norm.weight == 1).all()


@pytest.mark.parametrize(("checkpointing", "runs"), [(False, 1), (True, 2)])
def test_activation_checkpointing_recomputes_each_layer(checkpointing, runs):
    network, calls = parts.make_network(), []
    network.module.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    parts.make_learner(network, checkpointing=checkpointing).update(
        make_examples([[10]], [1]), GRPO, 1
    )
    assert len(calls) == runs


def test_auto_recomputes_only_what_does_not_fit():
    budget = MicroBatchBudget(
        "auto", "auto", TokenBudget(0, activations=1000, recomputed_activations=6000), "cpu"
    )
    assert [budget.max_tokens(prompt) for prompt in (50, 500, 5000)] == [1000, 2000, 6000]
    assert [budget.should_recompute(tokens) for tokens in (1000, 1001)] == [False, True]


def test_with_a_critic_one_set_of_gradients_is_counted_and_held():
    config = load_config(None, {"algorithm": "ppo", "algorithm.kl_coef": 0.1})
    counts = ParameterCounts(policy=10, trained=10, teacher=0, has_critic=True)
    assert counts.resident(config, "cpu") == (30, 40, 10)
    network = parts.make_network()
    parts.make_learner(network).update(make_examples([[10]], [1]), GRPO, 1)
    assert all(weight.grad is None for weight in network.module.parameters())


def test_a_shared_prompts_last_token_predicts_each_responses_first_token():
    batch = pack([parts.make_trajectory((1, 2), r) for r in ((5, 6), (3, 4, 9))], share=True)
    assert batch.tree.tokens == [1, 2, 3, 4, 5]
    assert (batch.predictor_rows, batch.targets) == ([1, 4, 1, 2, 3], [5, 6, 3, 4, 9])


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("budget", [1, 12, 20, 45])
def test_split_respects_the_token_budget_and_keeps_groups_together(budget, share):
    trajectories = [
        parts.make_trajectory((1, p, 3, 4), [s] * (s + 2)) for s in range(4) for p in range(3)
    ]
    sets = [x.indices for x in split([[one] for one in trajectories], budget, share)]
    assert sorted(n for numbers in sets for n in numbers) == list(range(12))
    for numbers in sets:
        assert (
            len(numbers) == 1
            or len(pack([trajectories[n] for n in numbers], share).tree.tokens) <= budget
        )
        if budget >= (14 if share else 26):
            assert len(numbers) % 4 == 0
