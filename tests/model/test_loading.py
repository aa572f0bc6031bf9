"""How the files of a model affect loading, sampling and export, tested through whole runs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from burnish import UserError
from tests.support import stock, tiny


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "own-model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_models_sampling_defaults_are_not_applied_but_are_exported(train, model, capsys):
    edit(model / "generation_config.json", temperature=0.1, top_k=2, repetition_penalty=2.0)
    run = train(model=model)
    assert "not the model's own temperature, top_k, repetition_penalty" in capsys.readouterr().err
    for row in stock.rollouts(run.dir, 1):
        expected = stock.logprobs(stock.load(model), row["prompt_ids"], row["response_ids"])
        torch.testing.assert_close(torch.tensor(row["logprobs"]), expected, rtol=1e-5, atol=1e-5)
    assert GenerationConfig.from_pretrained(run.model_dir).temperature == 0.1


def test_the_export_loads_in_float32_and_stops_where_it_was_trained_to(train, model):
    AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(model)
    edit(model / "generation_config.json", eos_token_id=9)
    run = train(model=model)
    exported = AutoModelForCausalLM.from_pretrained(run.model_dir)
    assert exported.dtype == torch.float32
    assert exported.config._attn_implementation == "sdpa"
    assert "burnish" not in (run.model_dir / "config.json").read_text()
    assert exported.generation_config.eos_token_id == [9, tiny.END]
    assert AutoTokenizer.from_pretrained(run.model_dir).chat_template == tiny.TEMPLATE


def test_a_model_with_no_template_no_pad_token_and_no_generation_config(train, tmp_path):
    model = tiny.save_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(None, pad_token=None))
    (model / "generation_config.json").unlink()
    row = stock.rollouts(train(model=model).dir, 1)[0]
    assert "".join(tiny.VOCABULARY[token] for token in row["prompt_ids"]) == row["prompt"]


def test_pickled_weights_are_refused(train, model):
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    with pytest.raises(UserError, match="pickled ones are never loaded"):
        train(model=model)


def test_a_missing_weight_is_an_error(train, model):
    weights = load_file(model / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="lack 1 of its weights, such as `model.norm.weight`"):
        train(model=model)


def test_the_models_own_code_runs_only_when_trusted(train, model, tmp_path):
    witness = tmp_path / "ran"
    (model / "own.py").write_text(f"open({str(witness)!r}, 'w').close()\n")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(model / "config.json", model_type="own", auto_map=own)
    with pytest.raises(UserError, match="model.trust_remote_code=true"):
        train(model=model)
    assert not witness.exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: shutil.rmtree(m), "there is no folder at"),
        (lambda m: (m / "config.json").unlink(), "holds no config.json"),
        (lambda m: (m / "config.json").write_text("{"), "cannot load"),
        (lambda m: (m / "model.safetensors").write_bytes(b"1234567890"), "cannot load"),
        (lambda m: [file.unlink() for file in m.glob("tokenizer*")], "no tokenizer files"),
        (
            lambda m: edit(m / "config.json", quantization_config={"quant_method": "fp8"}),
            "quantized",
        ),
    ],
)
def test_a_damaged_model_gets_a_message(train, model, damage, message):
    damage(model)
    with pytest.raises(UserError, match=message):
        train(model=model)


def test_a_model_that_the_hub_does_not_serve_gets_a_message(train, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(
        UserError, match="cannot load absent/model. It is not a folder, and the hub"
    ):
        train(model="absent/model")


def test_prompts_must_leave_room_in_the_models_context(train, tiny_model, capsys):
    model = tiny_model("gpt2", max_position_embeddings=32)
    run = train({"rollout.prompts_per_step": 10}, model=model)
    assert "over the limit of 20 tokens (the model's context of 32" in capsys.readouterr().err
    assert max(len(row["prompt_ids"]) for row in stock.rollouts(run.dir, 1)) <= 20
    with pytest.raises(UserError, match="`rollout.max_new_tokens` is 32.*context of 32"):
        train({"rollout.max_new_tokens": 32, "run.dir": run.dir.parent / "other"}, model=model)
