"""A mixture of experts in one process: its auxiliary losses, its load, and replayed routes."""

import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func
from transformers.models.switch_transformers.modeling_switch_transformers import router_z_loss_func

from burnish import UserError
from burnish.learner.torch_learner import TorchLearner
from burnish.model import moe as moe_module
from tests.support import multimodal, stock, tiny
from tests.support.gradient import ONE_SGD_STEP, assert_close, assert_step_is_stock

MIXED = {
    "num_hidden_layers": 3,
    "mlp_only_layers": (0,),
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
"""A dense layer comes first, so a router's number is not its layer's."""


def router_logits(model, rows):
    """Return each router's logits over all the tokens that training runs."""
    inputs = (torch.tensor([row["prompt_ids"] + row["response_ids"][:-1]]) for row in rows)
    each = (
        model.model(x, use_cache=False, output_router_logits=True).router_logits for x in inputs
    )
    return [torch.cat(layer) for layer in zip(*each, strict=True)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train.micro_batch_tokens": 30, "train.activation_checkpointing": True},
        {"model.tier": "plain", "train.micro_batch_tokens": 60},
        {"moe.aux_coef": 0},
    ],
    ids=["whole", "split", "plain", "z-loss alone"],
)
def test_the_auxiliary_losses_are_over_the_whole_update(train, tiny_model, settings):
    folder = tiny_model("qwen3_moe", **MIXED)
    dotted = {f"train.{key}": value for key, value in ONE_SGD_STEP.items()}
    settings = {"moe.aux_coef": 3.0, "moe.z_coef": 0.5} | settings
    run = train(settings | dotted | {"model": folder})
    model, rows = stock.load(folder), stock.rollouts(run.dir, 1)
    logits = router_logits(model, rows)
    aux = sum(load_balancing_loss_func((layer,), 4, 2) for layer in logits) / 2
    z = sum(router_z_loss_func(layer[None]) for layer in logits)
    loss = stock.grpo_loss(model, rows) + settings["moe.aux_coef"] * aux + 0.5 * z
    taken = stock.flat(model.parameters()) - stock.weights(run.model_dir)
    assert_close(model, taken, stock.gradient(model, loss))

    counts = torch.stack(
        [x.topk(2).indices.flatten().bincount(minlength=4) for x in logits]
    ).float()
    metrics = run.metrics[1]
    if settings["moe.aux_coef"]:
        assert metrics["moe/aux_loss"] == pytest.approx(aux.item(), 1e-5)
    assert metrics["moe/z_loss"] == pytest.approx(z.item(), 1e-5)
    assert metrics["loss"] == pytest.approx(loss.item(), 1e-5)
    assert metrics["moe/load_max"] == pytest.approx((counts.amax(1) / counts.mean(1)).max().item())
    assert metrics["moe/idle_experts"] == (counts == 0).float().mean()


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_moe", MIXED), ("deepseek_v3", {"num_hidden_layers": 3}), ("gpt_oss", {})],
)
def test_replay_with_unchanged_weights_changes_nothing(train, tiny_model, family, changes):
    model = tiny_model(family, **changes)
    run = train(model=model, moe={"replay": True}, train=ONE_SGD_STEP | {"micro_batch_tokens": 50})
    assert_step_is_stock(model, run)
    assert run.metrics[1]["moe/rerouted"] == 0


@pytest.mark.parametrize("tier", ["shared", "plain"])
def test_replay_over_turns(train, tiny_model, tier):
    settings = {"env.name": "tests.support.parts:Echo", "env.max_tokens": 90, "train.steps": 1}
    model = {"name": tiny_model("qwen3_moe", **MIXED), "tier": tier}
    metrics = train(settings, model=model, moe={"replay": True}).metrics[1]
    assert metrics["response/turns"] > 1
    assert metrics["moe/rerouted"] == 0


def test_a_changed_router_still_uses_the_recorded_experts(train, tiny_model, monkeypatch):
    folder, update = tiny_model("qwen3_moe", **MIXED), TorchLearner.update

    def negate_routers(model):
        for layer in model.model.layers[1:]:
            layer.mlp.gate.weight.data.neg_()

    def changed(learner, *arguments):
        negate_routers(learner.checkpointer.module)
        return update(learner, *arguments)

    monkeypatch.setattr(TorchLearner, "update", changed)
    settings = ONE_SGD_STEP | {"activation_checkpointing": True}
    run = train({"rollout.reuse_tokens": 0}, model=folder, moe={"replay": True}, train=settings)
    assert run.metrics[1]["moe/rerouted"] > 0.9

    before, after, recorded, total = stock.load(folder), stock.load(folder), {}, 0
    negate_routers(after)
    for n in (1, 2):
        before.model.layers[n].mlp.gate.register_forward_hook(
            lambda _, __, out, n=n: recorded.update({n: out[2]})
        )
        after.model.layers[n].mlp.gate.register_forward_hook(
            lambda _, __, out, n=n: (out[0], out[0].softmax(-1).gather(1, recorded[n]), recorded[n])
        )
    rows = stock.rollouts(run.dir, 1)
    for row in rows:
        stock.logprobs(before, ids := row["prompt_ids"], row["response_ids"])
        total -= row["advantage"] * stock.logprobs(after, ids, row["response_ids"]).sum()
    expected = stock.gradient(after, total / sum(len(row["response_ids"]) for row in rows))
    assert_close(after, stock.flat(after.parameters()) - stock.weights(run.model_dir), expected)
    routers = (m.model.layers[1].mlp.gate.weight for m in (after, stock.load(run.model_dir)))
    assert stock.distance(*routers) > 1e-3


def test_a_router_computes_in_float32():
    module = tiny.make_module("qwen3_moe")
    router, hidden = module.model.layers[0].mlp.gate, torch.randn(5, 32)
    exact = router(hidden)[0]
    moe_module.wrap_routers(module)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(router(hidden)[0], exact)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_a_linear_layer_inside_a_router_stays_in_float32(
    train, tmp_path, monkeypatch, capsys, kernels
):
    experts = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    settings = multimodal.GEMMA4_TEXT | experts | {"enable_moe_block": True}
    monkeypatch.setitem(tiny.SHARED, "gemma4_moe", ("gemma4_text", settings))
    model = tiny.save_model(tmp_path / "gemma4", "gemma4_moe", initializer_range=0.02)
    run = train({"model.dtype": "bfloat16", "model.kernels": kernels}, model=model)
    assert "failed its check" not in capsys.readouterr().err
    assert run.metrics[1]["mismatch/prob_error"] < 1.01


@pytest.mark.parametrize(
    ("family", "moe", "message"),
    [
        ("llama", {"aux_coef": 0.1}, "has no routers"),
        ("phimoe", {"replay": True}, "not choose by top-k"),
    ],
)
def test_unsupported_moe_settings_are_refused(train, tiny_model, family, moe, message):
    with pytest.raises(UserError, match=message):
        train(model=tiny_model(family), moe=moe)
