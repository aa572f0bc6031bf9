"""`burnish plan`, on folders that hold nothing but a config."""

import re

import pytest

from burnish.config.load import load_config
from burnish.config.schema import ModelConfig
from burnish.launch import build_models
from burnish.memory import token_budget
from burnish.memory.model_shape import ModelShape
from burnish.memory.planner import DeviceSpec, build_memory_model
from tests.support import hub, tiny

KV_BYTES = 36 * 2 * 8 * 128 * 2
"""The bytes of one token in the KV cache of Qwen3-8B."""
MODELS = {"8b": "Qwen/Qwen3-8B", "235b": "Qwen/Qwen3-235B-A22B"}


@pytest.fixture
def plan(command, tmp_path):
    def call(size, arguments, memory=80):
        hub.save_config(MODELS[size], tmp_path / size)
        return command("plan", *arguments.split(), f"model={size}", "--memory", memory)

    return call


def rows(out):
    table = out.partition("Peak\n")[2].partition("\n\n")[0]
    return [list(map(float, line.split()[-7:])) for line in table.splitlines()]


@pytest.mark.parametrize(
    ("size", "recipe", "billions", "ranks", "stages"),
    [
        ("8b", "qwen3-8b-32-gpus --devices 32", 8.19, 8, 1),
        ("235b", "qwen3-235b-a22b --devices 160", 235, 16, 8),
    ],
)
def test_the_large_recipes_fit(plan, size, recipe, billions, ranks, stages):
    status, out, _ = plan(size, recipe)
    assert (status, len(rows(out))) == (0, stages)
    assert f"{billions} billion parameters" in out
    assert "It fits." in out
    weights, moments, gradients = (sum(row[n] for row in rows(out)) * ranks for n in range(3))
    assert [weights, moments / 2, gradients] == pytest.approx([4 * billions] * 3, rel=0.02)


def test_with_no_layout_it_shows_the_one_that_it_suggests(plan):
    status, out, _ = plan("8b", "--devices 8")
    assert status == 0
    assert out.endswith("It fits. Suggested: parallel.data=8\n")
    assert rows(out)[0][:3] == [4.1, 8.2, 4.1]


def test_a_suggested_layout_fits(plan):
    given = "--devices 136 rollout.engine=vllm engine.gpus=8 placement.samplers=1"
    layout = plan("235b", given)[1].rpartition("Suggested: ")[2]
    assert plan("235b", f"{given} {layout}")[0] == 0


def test_no_layout_fits_if_an_engine_has_too_few_gpus_for_its_weights(plan):
    """The 16 GB of weights exceed an engine's half of one GPU, but not of two."""
    given = "--devices 4 parallel.data=4 rollout.engine=vllm model.lora.rank=8 engine.gpus="
    status, _, errors = plan("8b", f"{given}1", memory=24)
    assert (status, "No layout fits" in errors) == (2, True)
    assert plan("8b", f"{given}2", memory=24)[0] == 0


def test_lora_needs_little_optimizer_memory(plan):
    assert rows(plan("8b", "model.lora.rank=8")[1])[0][:2] == [16.5, 0.2]
    assert rows(plan("8b", "model.lora.rank=8 model.dtype=float32")[1])[0][:2] == [32.9, 0.2]


def test_frozen_weights_take_two_bytes_a_parameter(plan):
    """Of the 8.19 billion, a sharded learner keeps the embedding's 0.62 billion in float32."""
    given = "algorithm.kl_coef=0.1 --devices"
    assert rows(plan("8b", f"{given} 1", memory=400)[1])[0][0] == 49.1
    assert rows(plan("8b", f"{given} 8")[1])[0][0] == 6.3
    assert rows(plan("8b", f"{given} 2 parallel.data=2 model.lora.rank=8")[1])[0][0] == 8.9


def cache(out):
    """Return the cached tokens and the running sequences that the plan reports."""
    found = re.search(r"holds ([\d,]+) tokens\. .* sample (\d+) sequences? at once", out)
    return int(found[1].replace(",", "")), int(found[2])


def test_lora_on_80_gb_holds_300_000_cached_tokens(plan):
    status, out, _ = plan("8b", "model.lora.rank=16 rollout.max_new_tokens=16384")
    tokens, running = cache(out)
    assert (status, running) == (0, 20)
    assert 300_000 < tokens < (80e9 - 16.4e9) / KV_BYTES
    assert cache(plan("8b", "model.lora.rank=16")[1]) == (tokens, 256)


def test_a_dedicated_samplers_cache_has_what_its_bfloat16_weights_leave(plan):
    out = plan("8b", "--devices 9 parallel.data=8 placement.samplers=1")[1]
    weights = 2 * 8.19e9 + 2 * 151936 * 4096
    assert cache(out)[0] == pytest.approx((0.85 * 80e9 - weights) / KV_BYTES, rel=1e-3)


def test_a_group_stores_its_prompt_once(plan):
    """Each group takes 4096 + 8 x 1024 tokens, and what is left of the cache holds 3 responses."""
    given = "data.max_prompt_tokens=4096 rollout.samples_per_prompt=8 rollout.max_new_tokens=1024"
    out = plan("8b", f"model.lora.rank=16 {given} rollout.cache_tokens=32000")[1]
    assert cache(out) == (32000, 19)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("", "free memory with model.quantize=nf4"),
        ("rollout.cache_tokens=20000", "raise `rollout.cache_tokens`"),
        ("placement.samplers=1", "`parallel.sampler_tensor`"),
    ],
)
def test_too_few_sequences_at_once_are_an_error(plan, arguments, remedy):
    given = f"model.lora.rank=16 rollout.max_new_tokens=16384 {arguments}"
    status, out, errors = plan("8b", given, memory=40)
    assert status == 2
    assert cache(out)[1] < 8
    assert "at least 8. Lower `rollout.max_new_tokens`, or" in errors
    assert remedy in errors


def test_the_plain_tier_samples_one_group_at_a_time(plan):
    status, out, _ = plan("8b", "model.lora.rank=16 model.tier=plain rollout.samples_per_prompt=2")
    assert (status, cache(out)[1]) == (0, 2)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "llama4", *tiny.PLAIN])
def test_the_planner_knows_the_tier_that_the_parity_check_chooses(tiny_model, family):
    shape = ModelShape(ModelConfig(name=str(tiny_model(family))))
    assert shape.is_plain_tier == (family in tiny.PLAIN)


def test_the_suggested_layout_has_a_practical_cache(plan):
    given = "model.lora.rank=16 rollout.max_new_tokens=16384 --devices 2"
    status, _, errors = plan("8b", f"{given} parallel.data=2", memory=44)
    assert status == 2
    assert "parallel.sampler_tensor=2" in errors.rpartition("Suggested: ")[2]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model.lora.rank": 2},
        {"model.dtype": "bfloat16"},
        {"model.dtype": "bfloat16", "model.lora.rank": 2},
    ],
    ids=str,
)
def test_the_planned_cache_is_the_runs(small_run, train, monkeypatch, settings):
    budgets, measure = [], build_models._measure_budget
    monkeypatch.setattr(token_budget, "available_memory", lambda _: 10**9)
    monkeypatch.setattr(
        build_models, "_measure_budget", lambda *x: budgets.append(measure(*x)) or budgets[0]
    )
    settings = settings | {"train.steps": 1, "rollout.reuse_tokens": 0}
    train(settings)
    config = load_config(None, small_run | settings)
    planned = build_memory_model(config, DeviceSpec("cpu", 10**9)).cache_tokens
    assert planned == pytest.approx(budgets[0].cache, rel=1e-5)


def test_lora_on_a_cpu_leaves_room_for_the_prepacked_weights(small_run):
    config = load_config(None, small_run | {"model.lora.rank": 2})
    model = build_memory_model(config, DeviceSpec("cpu", 10**9))
    weights, adapter = 4 * model.model.parameters, 4 * 2 * 2 * (64 + 48 + 48 + 64 + 3 * 80)
    token_bytes = 2 * 2 * 2 * 8 * 4  # Layers, keys and values, KV heads, channels and bytes.
    # All but the embedding and five norms are prepacked, and the adapter has two moments.
    prepacked = weights - 4 * 32 * (len(tiny.VOCABULARY) + 5)
    cache_bytes = 0.6 * 10**9 - weights - prepacked - 3 * adapter
    assert model.cache_tokens == pytest.approx(cache_bytes / token_bytes, abs=1)


def test_only_linear_layers_are_counted_as_prepacked(small_run, tiny_model):
    def sampler_bytes(kernels):
        settings = {"model.dtype": "bfloat16", "model.kernels": kernels, "placement.samplers": 1}
        config = load_config(None, small_run | settings | {"model": str(tiny_model("qwen3_moe"))})
        return build_memory_model(config, DeviceSpec("cpu", 10**9)).dedicated_sampler_bytes()

    attention, head = 2 * 32 * (32 + 16 + 16 + 32), 32 * len(tiny.VOCABULARY)
    assert sampler_bytes("auto") - sampler_bytes("plain") == 2 * (attention + head)


@pytest.mark.parametrize(
    ("family", "settings", "reuses"),
    [
        ("llama", {"algorithm.dynamic_sampling": True}, True),
        ("gemma2", {"algorithm.dynamic_sampling": True}, False),
        ("llama", {"model.tier": "plain"}, False),
    ],
)
def test_the_activation_cache_is_planned_only_if_the_run_has_one(
    small_run, train, tiny_model, family, settings, reuses
):
    def peak(tokens):
        config = load_config(None, small_run | settings | {"rollout.reuse_tokens": tokens})
        return build_memory_model(config, DeviceSpec("cpu", 10**9)).peak

    settings = settings | {"model": str(tiny_model(family)), "train.steps": 1}
    assert (peak(None) > peak(0)) == ("reused_products" in train(settings).metrics[1]) == reuses


def test_qlora_fits_a_24_gb_gpu_and_is_never_sharded(plan):
    given = "model.lora.rank=16 model.quantize=nf4"
    status, out, _ = plan("8b", given, memory=24)
    assert (status, rows(out)[0][0]) == (0, 6.6)
    assert cache(out)[1] == 256
    assert plan("8b", f"{given} --devices 8", memory=24)[1].endswith("It fits.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--devices 1", "does not fit"),
        ("--devices 8 parallel.data=16", "needs 16 devices, and there are 8. Suggested: parallel"),
        ("parallel.tensor=16", "which is 8. The nearest layouts on as many ranks that work:\n"),
    ],
)
def test_impossible_layouts_are_errors(plan, arguments, message):
    status, _, errors = plan("235b" if arguments == "--devices 1" else "8b", arguments)
    assert status == 2
    assert message in errors


def test_on_this_machine(command, tiny_model):
    status, out, _ = command(
        "plan", f"model={tiny_model()}", "run.device=cpu", "parallel.pipeline=2"
    )
    assert (status, len(rows(out))) == (0, 2)
    assert "on 2 processes" in out


def test_micro_batches_leave_memory_for_gathered_weights(plan):
    assert plan("8b", "--devices 8 parallel.data=8 rollout.max_new_tokens=1024")[0] == 0


def test_a_suggestion_can_be_pasted_over_a_recipe(plan):
    given = "qwen3-8b-32-gpus --devices 32"
    assert plan("8b", f"{given} {plan('8b', given)[1].rpartition('Suggested: ')[2]}")[0] == 0


def test_a_shared_engine_must_fit_in_its_share(plan):
    given = "--devices 8 parallel.data=8 rollout.engine=vllm engine.options.gpu_memory_utilization"
    assert "the engine needs 16.5 GB, and has 20%" in plan("8b", f"{given}=0.2")[2]


def test_micro_batches_on_a_small_gpu_leave_room_for_the_fixed_overhead(plan, monkeypatch):
    monkeypatch.setitem(hub.CONFIGS[MODELS["8b"]], "num_hidden_layers", 4)
    assert plan("8b", "model.lora.rank=16 --devices 1", memory=15.8)[0] == 0
