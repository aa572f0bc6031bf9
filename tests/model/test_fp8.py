"""Block-quantized FP8 checkpoints, against a reference that converts one block at a time."""

import json

import pytest
import torch
from safetensors.torch import save_file

from burnish import UserError
from burnish.config.schema import ModelConfig
from burnish.distributed.weights import ModelWeights
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.model import loading
from burnish.model.fp8 import quantize
from burnish.weight_sync import engine_format
from tests.support import fp8, parts, stock
from tests.support.gradient import ONE_SGD_STEP, assert_step_is_stock

FAMILIES = pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "deepseek_v3"])
WEIGHT = "model.layers.1.mlp.up_proj.weight"
SCALE = f"{WEIGHT}_scale_inv"


@pytest.fixture
def quantized(tiny_model, tmp_path):
    return lambda family: fp8.quantise(tiny_model(family, **fp8.SIZES), tmp_path / "fp8")


def load(folder):
    return loading.load_module(ModelConfig(name=str(folder)), torch.device("cpu"))


@FAMILIES
def test_an_fp8_checkpoint_is_dequantized_and_trained(train, quantized, tmp_path, family):
    model = quantized(family)
    plain = fp8.dequantise(model, tmp_path / "plain")
    assert torch.equal(stock.flat(load(model).parameters()), stock.weights(plain))
    run = train(model=model, train=ONE_SGD_STEP)
    assert_step_is_stock(plain, run)
    assert not fp8.is_quantised(run.model_dir)
    before = run.metrics
    assert train(model=model, train=ONE_SGD_STEP | {"steps": 2}).metrics[:2] == before


@FAMILIES
def test_an_engine_gets_weights_in_the_checkpoints_format(quantized, tmp_path, family):
    model = quantized(family)
    store = ModelCheckpointer(ModelWeights(load(model)), parts.make_chat())
    form = engine_format.EngineWeightFormat(
        torch.float32, 1, loading.load_quantization(ModelConfig(name=str(model)))
    )
    engine_format.write_engine_weights(store, form, tmp_path / "sent")
    ours, theirs = fp8.tensors(tmp_path / "sent"), fp8.tensors(model)
    assert {n: (x.dtype, x.shape) for n, x in ours.items()} == {
        n: (x.dtype, x.shape) for n, x in theirs.items()
    }
    assert all(torch.allclose(ours[n].float(), x.float(), 1e-6, 0) for n, x in theirs.items())
    assert (
        json.loads((tmp_path / "sent/config.json").read_text())["quantization_config"]
        == fp8.SETTINGS
    )


def test_quantize_on_a_worked_example():
    weight = torch.tensor([[896.0, 1.0, 0.0], [-448.0, 3.0, 0.0], [7.0, 0.0, -1344.0]])
    values, scale = quantize(weight, (2, 2), torch.float32, power_of_two=False)
    assert scale.tolist() == [[2, 1], [1 / 64, 3]]
    assert values.float().tolist() == [[448, 0.5, 0], [-224, 1.5, 0], [448, 0, -448]]
    assert quantize(weight, (2, 2), torch.float32, power_of_two=True)[1].tolist() == [
        [2, 1],
        [1 / 64, 4],
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(SCALE), f"`{WEIGHT}` is FP8, and there is no"),
        (lambda t: t.pop(WEIGHT), f"`{SCALE}` has no weight"),
        (lambda t: t.update({SCALE: t[SCALE].T.contiguous()}), rf"`{WEIGHT}` .* be \[3, 2\]"),
        (lambda t: t.update({SCALE: t[SCALE][:2]}), rf"`{SCALE}` is F32 \[2, 2\]"),
        (lambda t: t.update({SCALE: t[SCALE].int()}), f"`{SCALE}` is I32"),
        (lambda t: t.update({WEIGHT: t[WEIGHT].float()}), f"`{WEIGHT}` has a scale, but is F32"),
        (lambda t: t[SCALE][0].fill_(torch.nan), f"`{SCALE}` has a scale that is negative, or not"),
    ],
)
def test_a_mismatched_weight_and_scale_are_an_error(quantized, damage, message):
    model = quantized("qwen3")
    damage(tensors := {name: x.clone() for name, x in fp8.tensors(model).items()})
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(UserError, match=message):
        load(model)


def test_fp8_weights_without_a_quantization_config_are_an_error(quantized):
    """Without their scales, the weights would be hundreds of times too large."""
    file = quantized("qwen3") / "config.json"
    config = json.loads(file.read_text())
    del config["quantization_config"]
    file.write_text(json.dumps(config))
    with pytest.raises(UserError, match="_scale_inv.*`quantization_config`"):
        load(file.parent)
