"""`model.quantize=nf4`, compared with stock `transformers`, bitsandbytes and PEFT."""

import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from burnish import UserError
from burnish.config.schema import ModelConfig
from burnish.model import bitsandbytes_import, frozen, frozen_layers
from burnish.tools.evaluation.settings import load_eval_config
from tests.learner.test_lora import LORA, SGD, TOKENS, trained
from tests.support import fp8, stock

QLORA = LORA | {"model.quantize": "nf4"}


def load_quantized(base):
    """It is in training mode, or on some CPUs bitsandbytes would use a bfloat16 kernel."""
    bitsandbytes_import.import_without_hub_kernel()
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", quantization_config=settings
    ).train()


def adapted(base, folder):
    return PeftModel.from_pretrained(load_quantized(base), folder, is_trainable=True).train()


def test_the_gradient_the_sampler_and_the_export_are_those_of_stock_qlora(train, tiny_model, capfd):
    base = tiny_model("qwen2")
    run = train(QLORA | SGD | {"algorithm.kl_coef": 0.3}, model=str(base))
    log = capfd.readouterr().err
    assert "4 bits (NF4)" in log
    assert "failed its check" not in log
    first, second = (adapted(base, run.dir / f"checkpoints/step-00000{n}") for n in (1, 2))
    rows = stock.rollouts(run.dir, 2)
    loss = stock.grpo_loss(first, rows, load_quantized(base), kl_coef=0.3)
    expected = stock.flat(torch.autograd.grad(loss, trained(first)))
    taken = (stock.flat(trained(first)) - stock.flat(trained(second))) / 0.1
    assert stock.distance(taken, expected) < 1e-4
    for row in rows:
        logprobs = stock.logprobs(first, row["prompt_ids"], row["response_ids"])
        torch.testing.assert_close(torch.tensor(row["logprobs"]), logprobs, rtol=1e-4, atol=1e-4)
    logits = second(TOKENS).logits
    assert stock.distance(stock.load(run.model_dir)(TOKENS).logits, logits) < 1e-4
    assert stock.distance(stock.load(base)(TOKENS).logits, logits) > 0.01


def test_ppo_in_bfloat16_resumes_and_exports(train, command, tmp_path):
    settings = QLORA | {"model.dtype": "bfloat16", "algorithm": "ppo", "rollout.max_new_tokens": 4}
    whole = train(settings | {"run.dir": tmp_path / "whole"})
    train(settings | {"train.steps": 1})
    resumed = train(settings)
    assert command("export", resumed.dir, "exported")[0] == 0
    assert load_eval_config(str(resumed.dir), {}).model.quantize is None
    for folder in (resumed.model_dir, tmp_path / "exported"):
        assert torch.equal(stock.weights(folder), stock.weights(whole.model_dir))
    assert whole.metrics[2]["mismatch/prob_error"] < 1.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_planner_predicts_the_bytes_that_are_held(tiny_model, dtype):
    settings = ModelConfig(name=str(tiny_model()), quantize="nf4")
    module = frozen.load(settings, torch.device("cpu"), dtype)
    total, _, saved = predicted = frozen.estimate_weight_counts(settings, dtype)
    assert sum(p.nbytes for p in module.parameters()) == 4 * (total - saved)
    assert frozen.count_weights(module) == predicted


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model.lora.rank": None, "model.lora.alpha": None}, "needs a `model.lora.rank`"),
        ("llama", {"rollout.engine": "vllm"}, "needs rollout.engine=builtin"),
        ("llama", {"parallel.data": 2}, "cannot be sharded"),
        ("llama", {"parallel.offload": "parameters"}, "cannot be sharded"),
        ("llama", {"placement.samplers": 1, "parallel.sampler_tensor": 2}, "cannot be sharded"),
        ("llama", {"train.backend": "megatron"}, "cannot be sharded"),
        ("qwen3_moe", {}, "experts are fused"),
        ("llama4", {}, "experts are fused"),
        ("gpt2", {}, "no `nn.Linear` layers"),
    ],
)
def test_what_cannot_be_quantized_is_refused(train, tiny_model, family, changes, message):
    with pytest.raises(UserError, match=message):
        train(QLORA | changes, model=str(tiny_model(family)))


def test_fp8_files_and_a_missing_extra_are_refused(train, tiny_model, tmp_path, monkeypatch):
    fp8.quantise(tiny_model(), tmp_path / "fp8")
    with pytest.raises(UserError, match="its files are quantized"):
        train(QLORA, model=str(tmp_path / "fp8"))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match=r"pip install 'burnish\[bitsandbytes\]'"):
        train(QLORA)


# For an odd number of input features, bitsandbytes calls `torch.compile`, which is slow.
@pytest.mark.representatives("(200, 96)", "(131, 50)")
@pytest.mark.parametrize("shape", [(200, 96), (131, 50), (129, 33)], ids=str)
def test_a_layer_that_is_dequantized_in_slices_matches_the_whole_matrix(monkeypatch, shape):
    bitsandbytes_import.import_without_hub_kernel()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    monkeypatch.setattr(frozen_layers, "_VALUES_PER_SLICE", 1)
    torch.manual_seed(0)
    layer = torch.nn.Linear(shape[1], shape[0]).requires_grad_(False)
    packed, state = quantize_4bit(layer.weight, blocksize=64, quant_type="nf4")
    layer.weight.data, layer.scales = packed, state.absmax
    layer.__class__ = frozen_layers.Nf4Linear
    assert len(list(layer.weight_slices(torch.float32))) > 2
    x, grad = torch.randn(2, 3, shape[1], requires_grad=True), torch.randn(2, 3, shape[0])
    found, expected = layer(x), x @ dequantize_4bit(packed, state).T + layer.bias
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (found, expected)))


LOAD_WITH_RECORDED_DOWNLOADS = """
import sys, kernels, torch
from burnish.config.schema import LoraConfig, ModelConfig
from burnish.model import frozen, lora

downloads = []
kernels.get_kernel = lambda name, **_: downloads.append(name)
adapter = LoraConfig(rank=2)
settings = ModelConfig(name=sys.argv[1], lora=adapter, quantize=sys.argv[2] or None)
lora.add_adapter(frozen.load(settings, torch.device("cpu"), torch.float32), adapter, 0)
print(downloads, "bitsandbytes" in sys.modules, sys.modules["kernels"] is kernels)
"""


@pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16"),
    reason="bitsandbytes downloads a kernel only on a CPU with AVX-512 BF16",
)
@pytest.mark.parametrize("quantize", ["", "nf4"])
def test_importing_bitsandbytes_downloads_no_kernel(tiny_model, quantize):
    command = [sys.executable, "-c", LOAD_WITH_RECORDED_DOWNLOADS, tiny_model(), quantize]
    assert subprocess.check_output(command, text=True) == "[] True True\n"
