"""Tensor, pipeline, context and expert parallelism, against one process and stock models."""

import itertools
import shutil

import pytest
import torch

import burnish
from burnish import UserError
from burnish.launch.proxies import RemoteLearner
from burnish.tools.export import export
from burnish.workers.rpc import rpc
from tests.support import fp8, outcome, stock, workers
from tests.support.gradient import (
    ONE_SGD_STEP,
    assert_same_offline,
    assert_same_steps,
    assert_step_is_stock,
)

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("rank_device", "forked", "worker_pids")]

AXES = ("data", "tensor", "pipeline", "context", "expert")
MODELS = {
    "dense": ("qwen2", {"tie_word_embeddings": True, "num_hidden_layers": 3}),
    "moe": ("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": (0,), "num_experts": 4}),
}
TWO_STEPS = ONE_SGD_STEP | {"steps": 2, "lr": 0.05, "micro_batch_tokens": 40}
"""In step 1, the KL has no gradient, and a critic or an adapter trains only its last layer."""
TERMS = {"kl_coef": 0.5, "entropy_coef": 0.05}
ROUTER_LOSSES = {"aux_coef": 0.5, "z_coef": 0.1}


def layout(*axes):
    """Give each axis two ranks. Experts are split over data-parallel ranks, so they add two."""
    sizes = dict.fromkeys(axes, 2)
    return sizes | ({"data": 2 * sizes.get("data", 1)} if "expert" in axes else {})


@pytest.fixture
def model(tiny_model):
    return lambda kind, **more: tiny_model(MODELS[kind][0], **MODELS[kind][1] | more)


@pytest.mark.parametrize(
    ("kind", "axes"),
    [
        pytest.param(kind, axes, id="-".join([kind, *axes]))
        for kind in MODELS
        for count in (1, 2)
        for axes in itertools.combinations(AXES if kind == "moe" else AXES[:-1], count)
    ],
)
@pytest.mark.representatives(
    "dense-data-context",
    "dense-tensor-pipeline",
    "dense-pipeline-context",
    "moe-data-tensor",
    "moe-pipeline-expert",
    "moe-context-expert",
)
def test_each_axis_and_each_pair(both, model, kind, axes):
    moe = ROUTER_LOSSES if kind == "moe" else {}
    runs = both(layout(*axes), model=model(kind), algorithm=TERMS, train=TWO_STEPS, moe=moe)
    assert runs[0].metrics[2]["kl"] > 1e-4
    assert_same_steps(model(kind), *runs)


@pytest.mark.parametrize("axis", AXES[1:])
@pytest.mark.parametrize("name", ["ppo", "lora", "sft", "dpo"])
@pytest.mark.representatives("ppo-tensor", "lora-context", "sft-expert", "dpo-pipeline")
def test_each_axis_with_ppo_lora_sft_and_dpo(both, model, tmp_path, rank_device, axis, name):
    folder = model("moe" if axis == "expert" else "dense")
    if name in ("sft", "dpo"):
        assert_same_offline(folder, tmp_path, name, layout(axis), rank_device)
        return
    dotted = {"critic.lr": 0.02} if name == "ppo" else {"model.lora.rank": 2}
    algorithm = TERMS | {"name": name.replace("lora", "grpo")}
    runs = both(layout(axis), dotted, model=folder, algorithm=algorithm, train=TWO_STEPS)
    assert_same_steps(folder, *runs)


SEQUENCE = {"tensor": 2, "sequence": True}


@pytest.mark.parametrize(
    ("family", "changes", "parallel"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, SEQUENCE | {"context": 2}),
        ("gemma2", {}, SEQUENCE | {"pipeline": 2}),
        ("deepseek_v3", {}, SEQUENCE | layout("expert")),
        ("phi3", {}, SEQUENCE),
        ("gpt_oss", {}, {"context": 2} | layout("expert")),
        ("gpt2", {"num_hidden_layers": 4}, {"pipeline": 3}),
        ("qwen3", {"num_hidden_layers": 7}, {"pipeline": 3, "virtual_stages": 2}),
        ("gemma3", {}, {"context": 4}),
        ("llama", {"num_attention_heads": 4}, {"context": 3}),
        ("qwen3_moe", {}, {"data": 4, "shards": 2, "expert": 2, "offload": "parameters"}),
    ],
    ids=str,
)
def test_other_architectures_and_layouts_match_stock(train, tiny_model, family, changes, parallel):
    """With biases, caps, sinks and shared experts; with fewer KV heads than ranks; interleaved."""
    folder = tiny_model(family, **changes)
    settings = ONE_SGD_STEP | {"micro_batch_tokens": 40, "activation_checkpointing": True}
    assert_step_is_stock(folder, train(model=folder, parallel=parallel, train=settings))


def test_interleaved_stages_with_a_critic_and_an_idle_data_parallel_rank(both, model):
    folder, parallel = model("dense", num_hidden_layers=5), layout("data", "pipeline")
    dotted = {"critic.lr": 0.02, "rollout.prompts_per_step": 1}
    given = {"model": folder, "algorithm": TERMS | {"name": "ppo"}, "train": TWO_STEPS}
    assert_same_steps(folder, *both(parallel | {"virtual_stages": 2}, dotted, **given))


def test_a_stage_with_nothing_to_train(both, model):
    dotted = {"model.lora.rank": 2, "model.lora.targets": ["layers.2.self_attn.q_proj"]}
    given = {"model": model("dense"), "train": TWO_STEPS | {"lr": 0.5}}
    assert_same_steps(model("dense"), *both(layout("tensor", "pipeline"), dotted, **given))


def test_experts_with_an_adapter_replay_and_sequence_parallelism(both, model):
    given = {"model": model("moe"), "moe": ROUTER_LOSSES | {"replay": True}, "train": TWO_STEPS}
    runs = both(SEQUENCE | layout("expert"), {"model.lora.rank": 2}, **given)
    assert_same_steps(model("moe"), *runs)


@pytest.mark.parametrize("truncation", [{"top_k": 5}, {"top_p": 0.8, "temperature": 0.7}], ids=str)
def test_top_k_and_top_p_work_over_a_split_vocabulary(train, tiny_model, truncation):
    dotted = {f"rollout.{key}": value for key, value in truncation.items()}
    run = train(dotted, parallel={"tensor": 2}, train=ONE_SGD_STEP)
    assert_step_is_stock(tiny_model(), run, **truncation)


@pytest.mark.usefixtures("needs_bfloat16")
def test_bfloat16(train, model):
    parallel = SEQUENCE | layout("expert") | {"sampler_tensor": 2}
    settings = {"model.dtype": "bfloat16", "model": model("moe"), "moe.replay": True}
    run = train(settings, parallel=parallel, train={"steps": 1, "lr": 1e-6})
    moved = stock.weights(run.model_dir) - stock.weights(model("moe"))
    assert moved.abs().median() == pytest.approx(1e-6, rel=0.1)
    assert run.metrics[1]["mismatch/prob_error"] < 1.1


def test_an_fp8_checkpoint_is_read_in_stages(train, tiny_model, tmp_path):
    source = tiny_model("qwen3_moe", num_hidden_layers=4, **fp8.SIZES)
    folder = fp8.quantise(source, tmp_path / "fp8")
    run = train(model=folder, parallel=layout("pipeline", "expert"), train=ONE_SGD_STEP)
    assert_step_is_stock(fp8.dequantise(folder, tmp_path / "plain"), run)


def test_bytes_sent_are_the_hidden_states_both_ways(train, tiny_model, tasks_file):
    """A policy and a reference go forward, and the policy back. No evaluation counts."""
    settings = {"algorithm.kl_coef": 0.1, "data.val": tasks_file, "train.eval_every": 1}
    run = train(settings | {"train.micro_batch_tokens": 1}, parallel={"pipeline": 2})
    for step in (1, 2):
        rows = stock.rollouts(run.dir, step)
        tokens = sum(len(row["prompt_ids"]) + len(row["response_ids"]) - 1 for row in rows)
        assert run.metrics[step]["pipeline/bytes_sent"] == 3 * tokens * 32 * 4


@pytest.mark.parametrize(
    ("kind", "more", "before", "afters"),
    [
        ("dense", {}, layout("tensor", "pipeline"), [{}, layout("data", "context")]),
        ("moe", {}, layout("tensor", "expert"), [layout("pipeline")]),
        ("dense", {}, {}, [layout("tensor", "pipeline")]),
        ("moe", {"algorithm": "ppo", "model.lora.rank": 2}, {}, [layout("tensor", "pipeline")]),
    ],
    ids=str,
)
@pytest.mark.representatives("moe-*")
def test_a_resume_under_another_layout(
    train, model, tmp_path, monkeypatch, kind, more, before, afters
):
    """With AdamW, so that the later steps show whether its moments were restored."""
    settings = more | {"model": model(kind, num_hidden_layers=4), "train.eps": 1e-4}
    whole = train(settings | {"train.steps": 4, "run.dir": tmp_path / "whole"})
    workers.before_ranks(monkeypatch, workers.write_small_files)
    half = train(settings, parallel=before)
    assert not before or len(list(half.dir.glob("checkpoints/*/shards/*"))) > 8
    start = stock.weights(half.model_dir)
    export(half.dir, tmp_path / "exported", False, None)
    assert torch.equal(stock.weights(tmp_path / "exported"), start)
    for number, after in enumerate(afters):
        folder = shutil.copytree(half.dir, tmp_path / str(number))
        parallel = dict.fromkeys(AXES, 1) | after
        run = burnish.train(folder, parallel=parallel, train={"steps": 4})
        assert stock.distance(*(stock.weights(r.model_dir) - start for r in (run, whole))) < 1e-3
        assert run.metrics[4]["grad_norm"] == pytest.approx(whole.metrics[4]["grad_norm"], 1e-4)


@pytest.mark.usefixtures("cpu_only")
def test_the_same_layout_resumes_bit_for_bit(train, model, tmp_path):
    settings = {"model": model("dense"), "parallel": layout("tensor", "pipeline")}
    whole = train(settings | {"train.steps": 3, "run.dir": tmp_path / "whole"})
    train(settings)
    resumed = train(settings | {"train.steps": 3})
    assert torch.equal(stock.weights(resumed.model_dir), stock.weights(whole.model_dir))
    assert outcome.metrics(resumed.dir) == outcome.metrics(whole.dir)


@pytest.mark.parametrize("axes", [*zip(AXES[1:]), ("tensor", "pipeline")], ids="-".join)
@pytest.mark.representatives("context", "expert", "tensor-pipeline")
def test_a_rank_reads_and_stores_only_its_share_of_the_weights(
    train, tiny_model, monkeypatch, axes
):
    folder, held = tiny_model("qwen3_moe", num_hidden_layers=12), []
    update = RemoteLearner.update

    def measuring(learner, *arguments):
        result = update(learner, *arguments)
        held.extend(learner.ranks.call_all(rpc(workers.held)))
        return result

    workers.before_ranks(monkeypatch, workers.note_rank)
    monkeypatch.setattr(RemoteLearner, "update", measuring)
    train({"train.steps": 1, "model": folder}, parallel=layout(*axes))
    whole = len(stock.weights(folder))
    assert len(held) == 2 ** len(axes)
    for read, weights, moments in held:
        assert weights == pytest.approx(whole / len(held), rel=0.03)
        assert moments == pytest.approx(2 * whole / len(held), rel=0.03)
        assert read < 0.62 * whole if "pipeline" in axes else read == whole


@pytest.mark.parametrize(
    ("family", "parallel", "message"),
    [
        ("bloom", {"context": 2}, "with parallel.context=2: that needs model.tier=shared"),
        ("bloom", {"sampler_tensor": 2, "data": 2}, "sampler_tensor"),
        ("qwen3_5", {"context": 2}, "`parallel.context` does not work with a hybrid"),
        ("lfm2", {"tensor": 2, "sequence": True}, "`parallel.sequence` does not work with a"),
    ],
)
def test_a_layout_that_the_model_does_not_support_is_refused(
    train, tiny_model, family, parallel, message
):
    with pytest.raises(UserError, match=message):
        train(model=tiny_model(family), parallel=parallel)


def test_the_layout_check_catches_a_missing_all_reduce(train, monkeypatch):
    workers.before_ranks(monkeypatch, workers.forget_sums)
    with pytest.raises(UserError, match="its log-probs on a probe are off by"):
        train(parallel={"tensor": 2})
