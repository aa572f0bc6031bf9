"""Against a real vLLM server on the CPU: `make test-vllm VLLM=path/to/bin/vllm`."""

import os

import psutil
import pytest
import torch

from burnish.inference.engines.client import EngineClient
from burnish.training.rl import RLTrainer
from tests.support import stock, workers
from tests.support.gradient import ONE_SGD_STEP

pytestmark = pytest.mark.vllm


@pytest.fixture
def on_vllm(tiny_model, monkeypatch):
    for name, value in {
        "HF_HUB_OFFLINE": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }.items():
        monkeypatch.setenv(name, value)
    yield {
        # Its CPU kernels take only some sizes of head.
        "model": tiny_model(hidden_size=256, intermediate_size=256, initializer_range=0.08),
        "rollout.engine": "vllm",
        "engine.command": [os.environ["VLLM"], "serve"],
        "engine.options": {
            "enforce-eager": True,
            # On a CPU, it crashes if it prefills a seeded request in chunks.
            "max-num-batched-tokens": 16384,
            "distributed-executor-backend": "uni",
        },
    }
    found = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    assert not [command for command in found if os.environ["VLLM"] in command]


def test_synchronous_steps_with_two_ranks(train, on_vllm):
    """The same prompts come at each step, long enough for its prefix cache to hold a block."""
    truncation = {"temperature": 0.8, "top_p": 0.9, "top_k": 30}
    settings = {"data.system_prompt": "add up " * 25, "rollout.prompts_per_step": 10}
    steps = ONE_SGD_STEP | {"steps": 4, "lr": 0.05}
    run = train(on_vllm | settings, rollout=truncation, parallel=2, train=steps)
    before = stock.load(on_vllm["model"])
    expected = stock.gradient(
        before, stock.grpo_loss(before, stock.rollouts(run.dir, 1), **truncation)
    )
    assert run.metrics[1]["grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-4)
    errors = [line["mismatch/prob_error"] for line in run.metrics[1:]]
    print("mismatch/prob_error:", errors)
    assert max(errors) < 1.001


def test_an_adapter(train, on_vllm):
    """In bfloat16, so the bound is that of its rounding."""
    settings = {"model.lora.rank": 8, "model.dtype": "bfloat16", "train.steps": 4, "train.lr": 0.01}
    run = train(on_vllm | settings)
    rows, initial = stock.rollouts(run.dir, 4), stock.load(on_vllm["model"])
    sampled = stock.flat(torch.tensor(row["logprobs"]) for row in rows)
    unmoved = stock.flat(stock.logprobs(initial, r["prompt_ids"], r["response_ids"]) for r in rows)
    assert (sampled - unmoved).abs().exp().mean() > 1.5
    errors = [line["mismatch/prob_error"] for line in run.metrics[1:]]
    print("mismatch/prob_error:", errors)
    assert max(errors) < 1.05


def test_weights_change_between_tokens(train, on_vllm, monkeypatch):
    """Each update waits until the next step's first response is back, with others under way."""
    chunks, parse = [], EngineClient._parse_chunk
    monkeypatch.setattr(EngineClient, "_parse_chunk", lambda *x: chunks.append(x) or parse(*x))

    def wait():
        seen = len(chunks)
        workers.eventually(lambda: len(chunks) > seen, 5)

    workers.once_at(monkeypatch, RLTrainer, "update", dict.fromkeys(range(5), wait))
    settings = {"rollout.max_lag": 1, "rollout.max_new_tokens": 200, "rollout.temperature": 0.3}
    run = train(on_vllm | settings | {"train.steps": 6, "train.lr": 0})
    rows = [row for step in range(1, 7) for row in stock.rollouts(run.dir, step)]
    mixed = sum(len(set(row["versions"])) > 1 for row in rows)
    print("responses with tokens of two versions:", mixed)
    assert mixed
    assert max(line["lag/max"] for line in run.metrics[1:]) == 1
    assert max(line["mismatch/prob_error"] for line in run.metrics[1:]) < 1.001
