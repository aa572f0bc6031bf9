"""Frozen weights that are held once, in bfloat16: a LoRA base, the reference and a teacher."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification

import burnish
from burnish import UserError
from burnish.config.schema import LoraConfig, ModelConfig
from burnish.distributed.weights import ModelWeights
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.learner.sharded_model import ModelPlacement
from burnish.model import frozen, lora, merged_weights, training_matmul, weight_files
from tests.learner.test_lora import LORA, SGD, adapted, trained
from tests.support import parts, stock
from tests.training.test_offline import PAIRS

BFLOAT16 = {"model.dtype": "bfloat16"}
CPU = torch.device("cpu")


@pytest.fixture
def saved_in(tiny_model, tmp_path):
    def save(dtype, family="llama"):
        folder = shutil.copytree(tiny_model(family), tmp_path / "base")
        stock.load(folder).to(dtype).save_pretrained(folder)
        return str(folder)

    return save


def hold_in_float32(patch):
    patch.setattr(ModelPlacement, "load_frozen", lambda self, settings, _: self.load(settings))
    patch.setattr(frozen, "copy_network", copy.deepcopy)


@pytest.mark.parametrize("files", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_moe"])
def test_the_planner_predicts_the_bytes_that_are_held(saved_in, family, files):
    settings = ModelConfig(name=saved_in(files, family))
    module = frozen.load(settings, CPU, torch.bfloat16)
    total, _, saved = frozen.estimate_weight_counts(settings, torch.bfloat16)
    assert sum(p.nbytes for p in module.parameters()) == 4 * (total - saved)
    assert frozen.count_weights(module) == frozen.estimate_weight_counts(settings, torch.bfloat16)


def test_streaming_reads_empty_tensors_and_scalars(tmp_path):
    tensors = {"empty": torch.zeros(0, 3), "scalar": torch.tensor(3.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    slices = weight_files.open_tensors(str(tmp_path), None, streaming=True)
    torch.testing.assert_close({name: x[...] for name, x in slices.items()}, tensors)


def test_norms_and_routers_stay_in_float32(saved_in):
    settings = ModelConfig(name=saved_in(torch.bfloat16, "qwen3_moe"))
    for name, weight in frozen.load(settings, CPU, torch.bfloat16).named_parameters():
        is_compact = name.endswith(("_proj.weight", "embed_tokens.weight", "lm_head.weight"))
        assert weight.dtype == (torch.bfloat16 if is_compact else torch.float32), name


def test_the_faster_backward_pass_without_native_bfloat16_gives_the_same_gradient(
    tiny_model, monkeypatch
):
    module = frozen.load(ModelConfig(name=str(tiny_model())), CPU, torch.bfloat16)
    x, grads = torch.linspace(-1, 1, 96).view(3, 32).requires_grad_(), []
    for emulates in (False, True):
        monkeypatch.setattr(training_matmul, "lacks_16_bit_matmul", lambda _, value=emulates: value)
        with torch.autocast("cpu", torch.bfloat16):
            y = module.model.layers[0].mlp(x)
        grads += torch.autograd.grad(y.float().square().sum(), x)
    assert stock.distance(*grads) < 2**-7


@pytest.mark.parametrize(("files", "rank"), [(torch.bfloat16, 4), (torch.float32, None)], ids=str)
def test_a_run_with_float32_frozen_weights_resumes_to_the_same_bits(
    train, saved_in, tiny_model, tmp_path, monkeypatch, files, rank
):
    """Without an adapter, the frozen models are the reference and the teacher."""
    monkeypatch.setattr(training_matmul, "lacks_16_bit_matmul", lambda _: False)
    settings = BFLOAT16 | {"model": saved_in(files), "model.lora.rank": rank}
    settings |= {"algorithm.kl_coef": 0.3, "rollout.max_new_tokens": 4}
    if not rank:
        settings |= {"algorithm.name": "distill", "algorithm.teacher": str(tiny_model("qwen2"))}
    whole = train(settings | {"run.dir": tmp_path / "whole"})
    with monkeypatch.context() as patch:
        hold_in_float32(patch)
        train(settings | {"train.steps": 1})
    resumed = train(settings)
    assert resumed.metrics[2]["kl"] == whole.metrics[2]["kl"] > 0
    assert torch.equal(stock.weights(resumed.model_dir), stock.weights(whole.model_dir))


@pytest.mark.parametrize("files", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_the_export_in_shards_is_pefts_float32_merge(
    saved_in, tmp_path, monkeypatch, family, files
):
    monkeypatch.setattr(merged_weights, "SHARD_BYTES", 1)
    base = saved_in(files, family)
    checkpointer = make_checkpointer(base)
    checkpointer.export_adapter(tmp_path / "adapter")
    checkpointer.export(tmp_path / "merged")
    expected = adapted(base, tmp_path / "adapter").merge_and_unload()
    assert torch.equal(stock.weights(tmp_path / "merged"), stock.flat(expected.parameters()))
    assert len(list((tmp_path / "merged").glob("*.safetensors"))) > 2
    assert '"dtype": "float32"' in (tmp_path / "merged/config.json").read_text()


def make_checkpointer(base):
    module = frozen.load(ModelConfig(name=base), CPU, torch.bfloat16)
    wrapper = lora.add_adapter(module, LoraConfig(rank=2), seed=0)
    for parameter in trained(module):
        parameter.data += 0.01
    return ModelCheckpointer(ModelWeights(module), parts.make_chat(), wrapper)


def test_float32_files_that_have_changed_are_not_merged_into(saved_in, tiny_model, tmp_path):
    base = saved_in(torch.float32)
    checkpointer = make_checkpointer(base)
    changed = stock.load(tiny_model())
    changed.lm_head.weight.data = changed.lm_head.weight.data * 2
    changed.save_pretrained(base)
    with pytest.raises(UserError, match="have changed during the run"):
        checkpointer.export(tmp_path / "merged")


def test_a_reward_model_is_exported_from_the_original_weights(
    command, tiny_model, tmp_path, monkeypatch
):
    data = parts.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    settings = LORA | SGD | BFLOAT16 | {"train.steps": 2}
    run = burnish.train(model=tiny_model(), data=data, algorithm="reward_model", **settings)
    load = frozen.load
    monkeypatch.setattr(frozen, "load", lambda model, cpu, _: load(model, cpu, torch.float32))
    assert command("export", run.dir, "whole")[0] == 0
    folders = (tmp_path / "whole", run.model_dir)
    models = map(AutoModelForSequenceClassification.from_pretrained, folders)
    assert torch.equal(*(stock.flat(model.parameters()) for model in models))
