"""Reuse of the sampler's activations. `tests/training/test_gradient.py` checks the gradient."""

from dataclasses import replace

import pytest
import torch

import burnish
from burnish.kernels.activation_cache import ActivationCache
from burnish.model.paged_attention import PagedLayout
from tests.learner.test_learner import GRPO, make_examples
from tests.support import parts, stock, tiny
from tests.support.gradient import ONE_SGD_STEP, assert_step_is_stock
from tests.support.marks import needs_gcc
from tests.support.sampler import make_sampler, requests, sampling


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("gcc", [True, False])
def test_nearly_all_products_are_reused(train, tiny_model, monkeypatch, family, gcc):
    if not gcc:
        monkeypatch.setattr("burnish.checks.kernels.can_build", lambda: False)
    run = train({"rollout.cache_tokens": 150}, model=tiny_model(family))
    assert all(metrics["reused_products"] > 0.99 for metrics in run.metrics[1:])


@pytest.mark.parametrize(
    ("tokens", "least", "most"), [(1, 0.001, 0.02), (30, 0.1, 0.4), (80, 0.2, 0.8)]
)
def test_a_cache_that_is_too_small_changes_no_gradient(train, tiny_model, tokens, least, most):
    run = train({"rollout.reuse_tokens": tokens}, train=ONE_SGD_STEP)
    assert least <= run.metrics[1]["reused_products"] <= most
    assert_step_is_stock(tiny_model(), run)


def test_it_can_be_turned_off_and_is_refused_where_it_cannot_run(train, tmp_path):
    assert "reused_products" not in train({"rollout.reuse_tokens": 0}).metrics[1]
    for change in (
        {"model.dtype": "float16"},
        {"model.tier": "plain"},
        {"model.kernels": "plain"},
    ):
        with pytest.raises(
            burnish.UserError, match="`rollout.reuse_tokens` needs model.tier=shared"
        ):
            train({"rollout.reuse_tokens": 9, "run.dir": tmp_path / "other"} | change)


@needs_gcc
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "qwen3_moe"])
def test_products_are_reused_in_bfloat16(train, tiny_model, family):
    model = tiny_model(family, initializer_range=0.05)
    run = train({"model.dtype": "bfloat16"}, model=model, train=ONE_SGD_STEP)
    assert run.metrics[1]["reused_products"] > 0.95
    before = stock.load(model)
    expected = stock.gradient(before, stock.grpo_loss(before, stock.rollouts(run.dir, 1)))
    taken = stock.flat(before.parameters()) - stock.weights(run.model_dir)
    assert stock.distance(taken, expected) < 0.05


@needs_gcc
@pytest.mark.parametrize("compared", [{"train.epochs": 2}, {"algorithm.kl_coef": 0.1}], ids=str)
def test_in_bfloat16_reuse_is_opt_in_if_passes_are_compared(train, tmp_path, compared):
    settings = {"model.dtype": "bfloat16", "train.steps": 1} | compared
    assert "reused_products" not in train(settings).metrics[1]
    run = train(settings | {"rollout.reuse_tokens": 500, "run.dir": tmp_path / "other"})
    assert run.metrics[1]["reused_products"] > 0.9


def test_a_sampler_bug_shows_in_the_metrics_but_not_in_the_gradient(train, tiny_model, monkeypatch):
    def corrupt(*_):
        read = PagedLayout.read
        monkeypatch.setattr(PagedLayout, "read", lambda *given: 1.05 * read(*given))

    monkeypatch.setattr(
        "burnish.launch.build_models.choose_kernels", lambda n, *_, **__: corrupt() or n
    )
    run = train(train=ONE_SGD_STEP)
    assert run.metrics[1]["mismatch/prob_error"] > 1.01
    assert run.metrics[1]["reused_products"] < 0.7

    model, rows = stock.load(tiny_model()), stock.rollouts(run.dir, 1)
    for row in rows:  # a first update takes the ratio to be 1
        row["logprobs"] = stock.logprobs(model, row["prompt_ids"], row["response_ids"]).tolist()
    taken = stock.flat(model.parameters()) - stock.weights(run.model_dir)
    assert stock.distance(taken, stock.gradient(model, stock.grpo_loss(model, rows))) < 1e-5


@pytest.mark.parametrize("change", [1.001, -1.0, torch.nan])
def test_weights_that_changed_since_the_recording_are_noticed(change):
    network, model = replace(parts.make_network(), hook=ActivationCache(500)), tiny.make_module()
    sampler = make_sampler(network)
    (group,) = sampler.sample(requests()[:1], sampling(4, 12, for_training=True))
    for module in (network.module, model):
        module.model.layers[1].mlp.up_proj.weight.data.mul_(change)
    for t, scores in zip(group, parts.make_learner(network).score(group), strict=True):
        expected = stock.logprobs(model, t.prompt_ids, t.response_ids)
        torch.testing.assert_close(scores.logprob, expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    assert 0.5 < network.hook.after_update()["reused_products"] < 0.9


def test_a_recording_serves_one_update_and_none_is_made_for_an_evaluation():
    network = replace(parts.make_network(), hook=ActivationCache(500))
    sampler = make_sampler(network)
    learner = parts.make_learner(network)
    for for_training in (False, True):
        (group,) = sampler.sample(requests()[:1], sampling(2, 9, for_training=for_training))
        examples = make_examples([t.response_ids for t in group], [1, -1], group[0].prompt_ids)
        first, second = (learner.update(examples, GRPO, 0.01).metrics for _ in range(2))
        assert first.get("reused_products") == (1 if for_training else None)
        assert "reused_products" not in second


def test_the_cache_is_the_first_thing_given_up_after_oom(caplog):
    network, errors = (
        replace(parts.make_network(), hook=ActivationCache(500)),
        [torch.OutOfMemoryError()],
    )

    def fail_once(*_):
        if errors:
            raise errors.pop()

    network.module.model.norm.register_forward_pre_hook(fail_once)
    sampler = make_sampler(network)
    (group,) = sampler.sample(requests()[:1], sampling(2, 9, for_training=True))
    assert "Retrying with rollout.reuse_tokens=0." in caplog.text
    parts.make_learner(network).score(group)
    assert (network.hook.after_update(), network.hook.free_memory()) == ({}, None)
