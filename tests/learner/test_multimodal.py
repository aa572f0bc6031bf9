"""Training the text model of a multimodal checkpoint."""

import json
import shutil
from functools import cache

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from burnish.config.schema import LoraConfig as LoraSettings
from burnish.config.schema import ModelConfig
from burnish.distributed.weights import ModelWeights
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.model import loading, lora
from burnish.weight_sync.engine_format import EngineWeightFormat, write_engine_weights
from tests.support import multimodal, parts, stock

TOKENS = torch.arange(6, 20)[None]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: multimodal.save_model(tmp_path_factory.mktemp(family), family))


def make_checkpointer(folder, rank=None, targets=()):
    module = loading.load_module(ModelConfig(name=str(folder)), torch.device("cpu"))
    wrapper = rank and lora.add_adapter(module, LoraSettings(rank=rank, targets=targets), seed=0)
    return ModelCheckpointer(ModelWeights(module), parts.make_chat(), wrapper)


def assert_has_processor_files(folder):
    for name, content in multimodal.PROCESSOR_FILES.items():
        assert (folder / name).read_text() == content


@pytest.mark.parametrize("family", ["qwen3_5", "llama4", "gemma3"])
def test_an_engine_gets_full_weights_under_the_checkpoints_names(checkpoint, tmp_path, family):
    source = checkpoint(family)
    write_engine_weights(
        make_checkpointer(source), EngineWeightFormat(torch.float32, 1, None), tmp_path
    )
    sent = {n: x for file in tmp_path.glob("*.safetensors") for n, x in load_file(file).items()}
    stored = load_file(source / "model.safetensors")
    assert {name for name in stored if "language_model" in name} <= sent.keys()
    torch.testing.assert_close(sent, {name: stored[name] for name in sent}, rtol=0, atol=0)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == family
    assert_has_processor_files(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5", "llama4", "gemma4"])
def test_an_engines_adapter_names_layers_of_the_checkpoint(checkpoint, tmp_path, family):
    source = checkpoint(family)
    checkpointer = make_checkpointer(source, rank=2)
    write_engine_weights(checkpointer, EngineWeightFormat(torch.float32, 1, None), tmp_path)
    sent = load_file(tmp_path / "adapter_model.safetensors")
    layers = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in sent}
    assert len(sent) == len(checkpointer.trainable_weights())
    assert {f"{layer}.weight" for layer in layers} <= load_file(source / "model.safetensors").keys()


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
@pytest.mark.parametrize("targets", [(), ("q_proj", "v_proj")])
def test_lora_adapts_exactly_the_layers_that_text_runs(checkpoint, tmp_path, family, targets):
    model, ran = stock.load(checkpoint(family)), set()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name.endswith(targets or ""):
            layer.register_forward_hook(lambda *_, name=name: ran.add(name))
    model(TOKENS)

    checkpointer = make_checkpointer(checkpoint(family), rank=2, targets=targets)
    assert {name.partition(".lora_")[0] for name in checkpointer.trainable_weights()} == ran - {
        "lm_head"
    }
    checkpointer.export_adapter(tmp_path)
    saved_targets = json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]
    assert all(any(name.endswith(target) for name in ran) for target in saved_targets)
    loaded = PeftModel.from_pretrained(model, tmp_path, is_trainable=True)
    ours = checkpointer.trainable_weights()
    assert {n for n, p in loaded.base_model.model.named_parameters() if p.requires_grad} == {*ours}


@pytest.mark.parametrize(("family", "rank"), [("gemma3", None), ("gemma4", 2)])
def test_exports_and_checkpoints_keep_the_processor_files(
    train, command, checkpoint, tmp_path, family, rank
):
    run = train({"model": checkpoint(family), "model.lora.rank": rank, "train.steps": 1})
    assert command("export", run.dir, "exported")[0] == 0
    for folder in (run.model_dir, run.dir / "checkpoints/step-000001", tmp_path / "exported"):
        assert_has_processor_files(folder)


@pytest.mark.parametrize(("family", "rank"), [("qwen3_5", None), ("llama4", None), ("qwen3_5", 2)])
def test_an_export_has_the_tower_that_was_not_loaded(checkpoint, tmp_path, family, rank):
    source = shutil.copytree(checkpoint(family), tmp_path / "source")
    checkpointer, export = make_checkpointer(source, rank), tmp_path / "export"
    expected = AutoModelForImageTextToText.from_pretrained(checkpoint(family))
    shutil.rmtree(source)
    for model in (expected, checkpointer.module):
        model.get_output_embeddings().weight.data *= 2
    checkpointer.export(export)
    loaded = AutoModelForImageTextToText.from_pretrained(export)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    if not rank:  # A full checkpoint is such an export.
        resumed = make_checkpointer(checkpoint(family))
        resumed.restore(export)
        torch.testing.assert_close(resumed.module.state_dict(), checkpointer.module.state_dict())


def test_an_adapter_with_vision_tower_weights_is_restored(checkpoint, tmp_path):
    """Format-1 checkpoints hold what PEFT's `all-linear` adapts, which includes the tower."""
    source, saved = checkpoint("gemma3"), tmp_path / "saved"
    settings = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    old = get_peft_model(stock.load(source), settings).eval()
    old.save_pretrained(saved, save_embedding_layers=False)
    weights = load_file(saved / "adapter_model.safetensors")
    assert any("vision_tower" in name for name in weights)

    checkpointer = make_checkpointer(source, rank=2)
    checkpointer.restore(saved)
    checkpointer.export(tmp_path / "merged")
    logits = stock.load(tmp_path / "merged")(TOKENS).logits
    torch.testing.assert_close(logits, old(TOKENS).logits, rtol=1e-4, atol=1e-4)

    damaged = shutil.copytree(saved, tmp_path / "damaged")
    del weights[min(name for name in weights if "language_model" in name)]
    save_file(weights, damaged / "adapter_model.safetensors")
    with pytest.raises(ValueError, match="its adapter differs in .*language_model"):
        checkpointer.restore(damaged)
