"""LoRA training and export, compared with PEFT on stock `transformers`."""

import copy
import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

import burnish
from burnish import UserError
from burnish.config.schema import LoraConfig
from burnish.model import lora, matmul
from burnish.model.network import Network
from tests.support import parts, stock
from tests.support.sampler import make_sampler, requests, sampling
from tests.training.test_offline import PAIRS

LORA = {"model.lora.rank": 4, "model.lora.alpha": 12}
SGD = {
    "train.optimizer": "sgd",
    "train.lr": 0.1,
    "train.max_grad_norm": None,
    "train.save_every": 1,
}
TOKENS = torch.arange(6, 20)[None]


def adapted(base, folder):
    return PeftModel.from_pretrained(stock.load(base), folder, is_trainable=True).eval()


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *(
            (family, {})
            for family in ("llama", "gpt2", "qwen3_moe", "phimoe", "llama4", "gemma2", "lfm2")
        ),
        *((family, {}) for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h")),
        ("llama", {"train.activation_checkpointing": True, "model.kernels": "plain"}),
    ],
)
@pytest.mark.representatives("llama-*", "gpt2-*", "qwen3_moe-*", "lfm2-*")
def test_the_second_step_is_pefts_gradient_with_the_base_as_reference(
    train, tiny_model, family, changes
):
    base = tiny_model(family)
    run = train(LORA | SGD | changes | {"algorithm.kl_coef": 0.3}, model=str(base))
    first, second = (adapted(base, run.dir / f"checkpoints/step-00000{n}") for n in (1, 2))
    loss = stock.grpo_loss(first, stock.rollouts(run.dir, 2), stock.load(base), kl_coef=0.3)
    expected = stock.flat(torch.autograd.grad(loss, trained(first), materialize_grads=True))
    taken = (stock.flat(trained(first)) - stock.flat(trained(second))) / 0.1
    assert stock.distance(taken, expected) < 1e-4
    assert run.metrics[2]["kl"] > 1e-6
    assert run.metrics[2]["mismatch/prob_error"] < 1.0001


def test_the_reference_shares_the_policys_weights(train, monkeypatch):
    deepcopy = copy.deepcopy

    def watched(value, *memo):
        assert not isinstance(value, Network)
        return deepcopy(value, *memo)

    monkeypatch.setattr(copy, "deepcopy", watched)
    assert "kl" in train(LORA | {"algorithm.kl_coef": 0.1}).metrics[1]


def test_the_sampler_uses_the_adapter_and_the_base_weights_stay_unchanged():
    network = parts.make_network()
    base = {p: p.detach().clone() for p in network.module.parameters()}
    sampler, learner = make_sampler(network), parts.make_learner(network)
    lora.add_adapter(network.module, LoraConfig(rank=2), seed=0)
    before = sampler.sample(requests()[:1], sampling())
    for _ in range(20):
        for parameter in trained(network.module):
            parameter.data += 0.003
        sampler.load(learner.weights(), version=0)
        (group,) = sampler.sample(requests()[:1], sampling())
    assert [group] != before
    for trajectory, scores in zip(group, learner.score(group), strict=True):
        torch.testing.assert_close(
            scores.logprob, torch.tensor(trajectory.logprobs), rtol=1e-5, atol=2e-5
        )
    assert all(torch.equal(p, was) for p, was in base.items())


def test_decoding_merges_every_layer_into_one_buffer():
    network, merged = parts.make_network(), []
    lora.add_adapter(network.module, LoraConfig(rank=2), seed=0)

    def prepack(weight, bias):
        if not isinstance(weight, torch.nn.Parameter):
            merged.append(weight)

    with network.with_kernels(prepack=prepack, fuse=None).decoding():
        assert len(merged) == 7 * network.module.config.num_hidden_layers
        assert len({weight.data_ptr() for weight in merged}) == 1


@pytest.mark.parametrize("has_onednn", [True, False])
def test_the_sampler_merges_each_layers_own_adapter(monkeypatch, has_onednn):
    has_onednn = has_onednn and matmul._has_onednn()
    monkeypatch.setattr(matmul, "_has_onednn", lambda: has_onednn)
    network = parts.make_network()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: pytest.fail("It reseeded CUDA."))
    lora.add_adapter(network.module, LoraConfig(rank=2, rslora=True), seed=0)
    for parameter in trained(network.module):
        parameter.data += 0.1 * torch.randn_like(parameter)
    (group,) = make_sampler(network).sample(requests()[:1], sampling())
    for trajectory, scores in zip(group, parts.make_learner(network).score(group), strict=True):
        assert stock.distance(scores.logprob, torch.tensor(trajectory.logprobs)) < 1e-5


def test_export_gives_an_adapter_or_a_merged_model_from_any_checkpoint(
    train, command, tiny_model, tmp_path
):
    run = train(LORA | SGD | {"train.lr": 1, "model.lora.rslora": True})
    checkpoint = run.dir / "checkpoints/step-000001"
    assert command("export", checkpoint, "adapter", "--adapter")[0] == 0
    assert command("export", checkpoint, "merged")[0] == command("export", run.dir, "last")[0] == 0
    saved = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (saved["use_rslora"], saved["lora_alpha"]) == (False, 24)
    logits = adapted(tiny_model(), tmp_path / "adapter")(TOKENS).logits
    assert torch.equal(adapted(tiny_model(), checkpoint)(TOKENS).logits, logits)
    torch.testing.assert_close(
        stock.load(tmp_path / "merged")(TOKENS).logits, logits, rtol=1e-4, atol=1e-4
    )
    assert stock.distance(stock.load(tiny_model())(TOKENS).logits, logits) > 0.01
    assert torch.equal(stock.weights(tmp_path / "last"), stock.weights(run.model_dir))
    assert not torch.equal(stock.weights(tmp_path / "last"), stock.weights(tmp_path / "merged"))


def test_export_of_whole_weights_and_of_a_reward_model(train, command, tiny_model, tmp_path):
    run = train(algorithm="ppo")
    assert command("export", run.dir, "whole")[0] == 0
    assert torch.equal(stock.weights(tmp_path / "whole"), stock.weights(run.model_dir))
    assert not list((tmp_path / "whole").rglob("optimizer*"))
    for arguments, message in [
        ((run.dir, "new", "--adapter"), "did not use LoRA"),
        ((run.dir, "whole"), "already exists"),
        ((tmp_path, "new"), "neither a run with a checkpoint"),
    ]:
        status, _, err = command("export", *arguments)
        assert (status, message in err) == (2, True)

    data = parts.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    run = burnish.train(model=tiny_model(), data=data, algorithm="reward_model", train={"steps": 2})
    assert command("export", run.dir, "judge")[0] == 0
    models = map(
        AutoModelForSequenceClassification.from_pretrained, (tmp_path / "judge", run.model_dir)
    )
    assert torch.equal(*(stock.flat(model.parameters()) for model in models))


def test_export_requires_the_adapters_original_base_model(train, command, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    run = train(LORA, model=base)
    base.rename(tmp_path / "moved")
    assert "give --base" in command("export", run.dir, "out")[2]
    assert "is not the model" in command("export", run.dir, "out", "--base", tiny_model("qwen2"))[2]
    assert command("export", run.dir, "out", "--base", "moved")[0] == 0


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["q_proj", "k_prj"], "no layer called `k_prj`"), ("lm_head", "cannot hold the embedding")],
)
def test_invalid_lora_targets_are_rejected(train, targets, message):
    with pytest.raises(UserError, match=message):
        train(LORA | {"model.lora.targets": targets})
