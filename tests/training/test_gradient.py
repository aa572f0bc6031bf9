"""A whole run's SGD step against the gradient that stock `transformers` gives for its rollouts."""

import pytest
import torch

from tests.support import parts, stock, tiny
from tests.support.gradient import ONE_SGD_STEP, TOLERANCE, assert_step_is_stock


@pytest.mark.parametrize(
    ("tied", "temperature", "micro_batch"), [(True, 1.0, "auto"), (False, 0.7, 40)]
)
@pytest.mark.parametrize("family", tiny.SHARED | tiny.PLAIN)
@pytest.mark.representatives("*-False-0.7-40", "llama-*", "gemma2-*", "gpt2-*")
def test_the_gradient_of_each_model_family(
    train, tiny_model, capsys, family, tied, temperature, micro_batch
):
    model = tiny_model(family, tie_word_embeddings=tied)
    run = train(
        model=model,
        rollout={"temperature": temperature},
        train=ONE_SGD_STEP | {"micro_batch_tokens": micro_batch},
    )
    assert (
        f"runs with model.tier={'shared' if family in tiny.SHARED else 'plain'}"
        in capsys.readouterr().err
    )
    assert_step_is_stock(model, run, temperature=temperature)


@pytest.mark.parametrize("temperature", [0.3, 1.6])
@pytest.mark.parametrize("micro_batch", [1, 25, 64, 10_000])
def test_any_micro_batch_and_temperature(train, tiny_model, micro_batch, temperature):
    run = train(
        rollout={"temperature": temperature},
        train=ONE_SGD_STEP | {"micro_batch_tokens": micro_batch},
    )
    assert_step_is_stock(tiny_model(), run, temperature=temperature)


@pytest.mark.parametrize(
    "cut", [{"top_p": 0.8}, {"top_k": 9}, {"top_k": 20, "top_p": 0.9, "temperature": 0.8}]
)
def test_top_p_and_top_k(train, tiny_model, cut):
    assert_step_is_stock(tiny_model(), train(rollout=cut, train=ONE_SGD_STEP), **cut)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2", "lfm2", "bloom"])
def test_activation_checkpointing(train, tiny_model, family):
    settings = ONE_SGD_STEP | {"activation_checkpointing": True, "micro_batch_tokens": 60}
    model = tiny_model(family)
    assert_step_is_stock(model, train(model=model, train=settings))


def test_the_gradient_with_model_tier_plain(train, tiny_model):
    model = tiny_model("gemma2")
    run = train({"model.tier": "plain"}, model=model, train=ONE_SGD_STEP)
    assert_step_is_stock(model, run)


def test_flat_groups_count_in_the_denominator_and_failures_do_not(train, tiny_model):
    def reward(response_ids, answer):
        if answer == 0:
            return 0.1
        return None if response_ids[0] % 4 == 0 else parts.hash_reward(response_ids)

    run = train(
        {"data.shuffle": False, "rollout.samples_per_prompt": 8}, reward=reward, train=ONE_SGD_STEP
    )
    assert run.metrics[1]["reward/flat_groups"] == pytest.approx(1 / 3)
    assert run.metrics[1]["reward/failed"] > 0
    assert_step_is_stock(tiny_model(), run)


def test_clipping_the_norm(train, tiny_model):
    run = train(train=ONE_SGD_STEP | {"max_grad_norm": 0.1})
    taken = stock.weights(tiny_model()) - stock.weights(run.model_dir)
    assert run.metrics[1]["grad_norm"] > 0.2
    assert taken.norm().item() == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize(
    ("minibatches", "epochs", "kl_coef"), [(2, 1, 0), (1, 3, 0), (1, 1, 0.5), (2, 2, 0.5)]
)
def test_minibatches_epochs_and_kl_over_two_steps(train, tiny_model, minibatches, epochs, kl_coef):
    rate = 0.1
    run = train(
        algorithm={"kl_coef": kl_coef},
        rollout={"prompts_per_step": 4, "temperature": 0.9},
        train=ONE_SGD_STEP | {"steps": 2, "lr": rate, "minibatches": minibatches, "epochs": epochs},
    )
    model, reference = stock.load(tiny_model()), stock.load(tiny_model())
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in (1, 2):
        rows = stock.rollouts(run.dir, step)
        for part in list(range(minibatches)) * epochs:
            mine = [row for row in rows if row["group"] * minibatches // 4 == part]
            optimizer.zero_grad()
            stock.grpo_loss(model, mine, reference, kl_coef, temperature=0.9).backward()
            optimizer.step()
    start = stock.flat(reference.parameters())
    moved = stock.weights(run.model_dir) - start
    assert stock.distance(moved, stock.flat(model.parameters()) - start) < TOLERANCE
    assert (run.metrics[2]["clip_fraction"] > 0) == (minibatches * epochs > 1)
    assert (run.metrics[2].get("kl", 0) > 0) == (kl_coef > 0)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "lfm2"])
def test_sampler_and_learner_agree_after_updates(train, tiny_model, family):
    run = train(model=tiny_model(family), train={"steps": 4, "lr": 1e-2, "minibatches": 2})
    assert all(metrics["mismatch/prob_error"] < 1.001 for metrics in run.metrics[1:])
    # The sampler did move on: the initial model would not have given its last log-probs.
    row = stock.rollouts(run.dir, 4)[0]
    initial = stock.logprobs(stock.load(tiny_model(family)), row["prompt_ids"], row["response_ids"])
    assert not torch.allclose(initial, torch.tensor(row["logprobs"]), atol=1e-2)


def test_entropy_is_the_stock_mean(train, tiny_model):
    run, model = train(train={"steps": 1}), stock.load(tiny_model())
    rows = stock.rollouts(run.dir, 1)
    every = torch.cat([stock.log_policy(model, r["prompt_ids"], r["response_ids"]) for r in rows])
    expected = torch.distributions.Categorical(logits=every).entropy().mean().item()
    assert run.metrics[1]["entropy"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2"])
def test_bfloat16_is_close_to_float32_and_keeps_float32_weights(train, tiny_model, family):
    model = tiny_model(family, initializer_range=0.05)
    run = train({"model.dtype": "bfloat16"}, model=model, train=ONE_SGD_STEP)
    before = stock.load(model)
    expected = stock.gradient(before, stock.grpo_loss(before, stock.rollouts(run.dir, 1)))
    taken = stock.flat(before.parameters()) - stock.weights(run.model_dir)
    assert TOLERANCE < stock.distance(taken, expected) < 0.05
    assert run.metrics[1]["mismatch/prob_error"] < 1.02
