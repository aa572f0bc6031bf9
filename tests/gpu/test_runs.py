"""Whole runs with the GPU kernels, compared with the gradient of stock `transformers` on a CPU."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from burnish.checks import kernels
from burnish.checks.kernels import choose_kernels
from burnish.checks.parity import choose_tier
from burnish.model.cuda_graphs import CudaCapture
from tests.gpu.device import DEVICE, ON_GPU, needs_gpu
from tests.support import stock, tiny
from tests.support.gradient import ONE_SGD_STEP, assert_step_is_stock
from tests.support.sampler import make_sampler, requests, sampling

pytestmark = pytest.mark.gpu

ALL = "fused head, tree attention, paged attention, torch.compile, CUDA graphs."
SMALL = {
    "rollout.prompts_per_step": 2,
    "rollout.samples_per_prompt": 3,
    "rollout.max_new_tokens": 6,
}


@pytest.fixture
def train(train, monkeypatch):
    """Without a GPU, try the GPU kernels on the CPU, with a fake graph that reruns its pass."""

    def choose(network, longest, compiling, is_sampler):
        candidates = kernels.gpu_candidates(network, longest, compiling, lambda: lambda work: work)
        return kernels.enable_passing(network, list(candidates))

    torch.compiler.reset()
    if ON_GPU:
        return lambda dotted, **sections: train({"run.device": "cuda"} | dotted, **sections)
    monkeypatch.setattr("burnish.launch.build_models.choose_kernels", choose)
    return lambda dotted, **sections: train(
        SMALL | {"rollout.reuse_tokens": 0} | dotted, **sections
    )


def passed(capsys):
    said = " ".join(capsys.readouterr().err.split())
    return said.partition("passed their checks: ")[2], said


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
@pytest.mark.representatives("*" if ON_GPU else "gpt_oss")
def test_one_step_in_float32_is_stock(train, tiny_model, capsys, family):
    settings = {"model.dtype": "float32", "model.compile": False}
    run = train(settings, model=tiny_model(family), train=ONE_SGD_STEP)
    names, said = passed(capsys)
    assert "fused head, tree attention, paged attention" in names, said
    assert_step_is_stock(tiny_model(family), run)


def test_fsdp_on_one_rank_takes_the_stock_step(train, tiny_model):
    """Offloading the parameters shards the model, and so starts a rank with a process group."""
    settings = {"model.dtype": "float32", "model.compile": False, "parallel.offload": "parameters"}
    assert_step_is_stock(tiny_model(), train(settings, train=ONE_SGD_STEP))


def test_compiled_layers_give_the_stock_step_and_serve_every_layer_and_length(
    train, tiny_model, capsys, tmp_path
):
    model = tiny_model("qwen3", num_hidden_layers=3)
    step = partial(train, model=model)
    settings = ONE_SGD_STEP | {"micro_batch_tokens": 40}
    run = step({"model.dtype": "float32"}, train=settings)
    names, said = passed(capsys)
    assert names.startswith(ALL), said
    assert_step_is_stock(model, run)

    graphs = counters["stats"]["unique_graphs"]
    other = {"model.dtype": "float32", "run.seed": 1, "run.dir": tmp_path / "other"}
    run = step(other, train=settings | {"activation_checkpointing": True})
    assert counters["stats"]["unique_graphs"] == graphs > 0
    assert_step_is_stock(model, run)


@needs_gpu
@pytest.mark.parametrize(
    ("family", "dtype", "expected"),
    [("qwen3", "auto", ALL), ("qwen3", "float16", ALL), ("qwen3_moe", "auto", "grouped experts")],
    ids=["defaults", "float16", "experts"],
)
def test_16_bits_on_every_fast_path(train, tiny_model, capsys, family, dtype, expected):
    """With all experts chosen for each token, rounding cannot change a route."""
    experts = {"num_experts_per_tok": 6} if family == "qwen3_moe" else {}
    model = tiny_model(family, initializer_range=0.05, **experts)
    settings = {"rollout.max_new_tokens": 40, "model.dtype": dtype, "model.compile": not experts}
    run = train(settings, model=model, train=ONE_SGD_STEP)
    names, said = passed(capsys)
    assert "float16." in said
    assert names.startswith(expected), said
    before = stock.load(model)
    expected = stock.gradient(before, stock.grpo_loss(before, stock.rollouts(run.dir, 1)))
    taken = stock.flat(before.parameters()) - stock.weights(run.model_dir)
    assert stock.distance(taken, expected) < 0.05
    assert run.metrics[1]["mismatch/prob_error"] < 1.02


@needs_gpu
def test_flex_attention_takes_over_if_our_kernel_fails(train, tiny_model, capsys, monkeypatch):
    monkeypatch.delattr("burnish.kernels.gpu.attention.TritonTreeLayout")
    settings = {"model.dtype": "float32", "model.compile": False}
    run = train(settings, model=tiny_model("qwen3"), train=ONE_SGD_STEP)
    names, said = passed(capsys)
    assert "FlexAttention" in names, said
    assert_step_is_stock(tiny_model("qwen3"), run)


@needs_gpu
def test_later_rollouts_replay_the_first_ones_graphs(train, tiny_model, monkeypatch):
    """The learning rate is so high that a graph on stale weights would show as a mismatch."""
    captures, capture = [], CudaCapture.__call__
    monkeypatch.setattr(CudaCapture, "__call__", lambda *x: captures.append(1) or capture(*x))
    settings = SMALL | {"model.compile": False, "train.lr": 0.02, "train.steps": 4}
    run = train(settings, model=tiny_model("qwen3", initializer_range=0.05))
    assert len(captures) == 2  # The other is the start-up check's.
    assert all(line["mismatch/prob_error"] < 1.02 for line in run.metrics[1:])


@needs_gpu
def test_the_samplers_memory_is_released():
    module = tiny.make_module(head_dim=128).to(DEVICE)
    sampler = make_sampler(choose_kernels(choose_tier(module, "auto", 500), 500, False), 10**6)
    sampler.sample(requests(), sampling())  # libraries take their workspaces
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    sampler.sample(requests(), sampling(samples=64, new=400))
    cache = 256 * 400 * 2 * 2 * 256 * 4  # rows, tokens, layers, keys and values, width, bytes
    assert torch.cuda.max_memory_reserved() - before > cache * 0.9
    assert torch.cuda.memory_reserved() - before < cache * 0.25
