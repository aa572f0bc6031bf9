"""DeepSeek-V4 and gpt-oss in the formats in which they are published, against stock models."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig

from burnish import UserError
from burnish.checks.parity import choose_tier
from burnish.config import schema
from burnish.config.load import load_config
from burnish.config.schema import ModelConfig
from burnish.learner.forward_backward import ForwardBackward
from burnish.learner.optimizer import TorchOptimizer
from burnish.memory import token_budget
from burnish.memory.model_shape import ModelShape
from burnish.memory.planner import DeviceSpec, build_memory_model
from burnish.model import in_memory, loading, lora
from burnish.tools.export import export
from tests.learner.test_lora import SGD, TOKENS, adapted, trained
from tests.support import fp8, published, stock, tiny
from tests.support.gradient import ONE_SGD_STEP, assert_same_steps, assert_step_is_stock

FAMILIES = pytest.mark.parametrize("family", ["deepseek_v4", "gpt_oss"])
EXPERT_LORA = {"model.lora.rank": 2, "model.lora.targets": ["all-linear", "experts"]}
EXPERT_PARALLEL = {"data": 2, "expert": 2}


@pytest.fixture
def save(tmp_path):
    """Gives a family's quantized folder, and one with the same values unquantized."""
    return lambda family: published.SAVERS[family](tmp_path / family)


@pytest.fixture
def ranks(rank_device, forked, worker_pids):
    """Sets up a test of several ranks."""


def load(folder, **options):
    return loading.load_module(ModelConfig(name=str(folder)), torch.device("cpu"), **options)


def assert_unquantized(folder):
    config = json.loads((folder / "config.json").read_text())
    assert not {"quantization_config", "expert_dtype"} & config.keys()
    assert {x.dtype for x in fp8.tensors(folder).values()} <= {torch.float32, torch.int64}


@pytest.mark.models
@pytest.mark.parametrize("family", published.SAVERS)
def test_the_loaded_weights_are_the_worked_values(save, family):
    model, plain = save(family)
    expected = stock.load(plain).state_dict()
    for streaming in (False, True):
        found = load(model, streaming=streaming).state_dict()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.models
@FAMILIES
def test_a_step_is_stock_and_the_run_resumes(train, save, family):
    model, plain = save(family)
    settings = {"model": model, "moe.replay": True}
    run = train(settings, train=ONE_SGD_STEP)
    assert_step_is_stock(plain, run)
    assert_unquantized(run.model_dir)
    # DeepSeek-V4 then has more compressed entries than its indexer may choose.
    assert min(len(row["prompt_ids"]) for row in stock.rollouts(run.dir, 1)) > 12
    run = train(settings, train=ONE_SGD_STEP | {"steps": 2})
    assert run.metrics[2]["mismatch/prob_error"] < 1.001


@pytest.mark.ranks
@FAMILIES
def test_a_step_with_expert_parallelism_is_stock(ranks, train, save, family):
    model, plain = save(family)
    settings = ONE_SGD_STEP | {"micro_batch_tokens": 60, "activation_checkpointing": True}
    run = train(model=model, parallel=EXPERT_PARALLEL, train=settings)
    assert_step_is_stock(plain, run)
    assert_unquantized(run.model_dir)


@pytest.mark.models
def test_weight_decay_leaves_the_indexer_out(save):
    module = load(save("deepseek_v4")[0])
    before = {name: x.clone() for name, x in module.named_parameters() if x.dim() > 1}
    passes = ForwardBackward(choose_tier(module, "plain", 32))
    # The gradients are zero here, as the indexer's are in a sharded run.
    TorchOptimizer(passes, schema.TrainConfig(weight_decay=0.1), False).step(lr=0.1)
    kept = {name for name, x in before.items() if x.equal(module.get_parameter(name))}
    assert kept == {name for name in before if ".indexer." in name} != set()


@pytest.mark.models
@FAMILIES
def test_lora_on_the_experts_is_pefts_across_a_resume(train, save, tmp_path, family):
    model, plain = save(family)
    train(EXPERT_LORA | SGD | {"train.steps": 1}, model=model)
    run = train(EXPERT_LORA | SGD, model=model)
    first, second = (adapted(plain, run.dir / f"checkpoints/step-00000{n}") for n in (1, 2))
    loss = stock.grpo_loss(first, stock.rollouts(run.dir, 2))
    expected = stock.flat(torch.autograd.grad(loss, trained(first), materialize_grads=True))
    taken = (stock.flat(trained(first)) - stock.flat(trained(second))) / 0.1
    assert stock.distance(taken, expected) < 1e-4
    assert run.metrics[2]["mismatch/prob_error"] < 1.0001

    export(run.dir, tmp_path / "adapter", True, None)
    merged, base = stock.load(run.model_dir), stock.load(plain).state_dict()
    by_peft = adapted(plain, tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), by_peft.state_dict())
    assert not any(x.equal(base[name]) for name, x in merged.named_parameters() if x.dim() == 3)
    assert_unquantized(run.model_dir)


@pytest.mark.ranks
@FAMILIES
@pytest.mark.representatives("gpt_oss")
def test_lora_on_the_experts_with_expert_parallelism(ranks, both, save, family):
    model, plain = save(family)
    steps = ONE_SGD_STEP | {"steps": 2, "lr": 0.05}
    assert_same_steps(plain, *both(EXPERT_PARALLEL, EXPERT_LORA, model=model, train=steps))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "placed"),
    [
        ("gpt_oss", {"placement.samplers": 1}),
        ("gpt_oss", {"parallel.pipeline": 2}),
        ("gpt_oss", {"parallel.context": 2}),
        ("deepseek_v4", {"placement.samplers": 1}),
        ("deepseek_v4", {"parallel.data": 2}),
    ],
    ids=str,
)
@pytest.mark.representatives("gpt_oss-*samplers*")
def test_a_samplers_copy_gets_the_experts_adapter(ranks, train, save, family, placed):
    model, plain = save(family)
    settings = EXPERT_LORA | SGD | placed | {"model.lora.targets": ["experts"], "train.lr": 3}
    run = train(settings, model=model)
    assert run.metrics[2]["mismatch/prob_error"] < 1.0001
    row = stock.rollouts(run.dir, 2)[0]
    initial = stock.logprobs(stock.load(plain), row["prompt_ids"], row["response_ids"])
    assert (initial - torch.tensor(row["logprobs"])).abs().max() > 1e-3


@pytest.mark.models
def test_the_backward_pass_keeps_no_merged_copy_of_the_experts():
    module, shapes = tiny.make_module("gpt_oss"), []
    lora.add_adapter(module, schema.LoraConfig(rank=2, targets=["all-linear", "experts"]), seed=0)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), lambda _: None):
        module(TOKENS)
    assert shapes
    assert not {(4, 32, 96), (32, 96), (4, 48, 32), (48, 32)} & set(shapes)


@pytest.mark.models
def test_the_planner_sizes_the_published_models(tmp_path):
    def shape(family, **changes):
        AutoConfig.for_model(family, **changes).save_pretrained(tmp_path / family)
        return ModelShape(ModelConfig(name=str(tmp_path / family)))

    mxfp4 = {"quantization_config": {"quant_method": "mxfp4"}}
    gpt_oss = shape("gpt_oss", num_hidden_layers=24, num_local_experts=32, **mxfp4)
    # This is the `total_size` in the index of gpt-oss-20b's files.
    assert gpt_oss.engine_bytes(torch.bfloat16) == 13_761_264_768
    flash = shape("deepseek_v4", quantization_config=fp8.SETTINGS, expert_dtype="fp4")
    assert (round(flash.parameters / 1e9), flash.is_plain_tier) == (284, True)


@pytest.mark.models
def test_the_memory_estimates_cover_eager_attention(save, small_run):
    """On a long sequence, most of what DeepSeek-V4 saves is its attention probabilities."""
    model, _ = save("deepseek_v4")
    config = load_config(None, small_run | {"model": str(model), "data.max_prompt_tokens": 500})
    planned = build_memory_model(config, DeviceSpec("cpu", 1e10))
    network, length = choose_tier(load(model), "plain", 512), planned.max_seq_len
    saved = token_budget._saved_bytes(network, length, recompute=False)
    peak = saved / length * 4 / 3  # The backward pass works on one more of the three layers.
    budget = token_budget.measure_token_budget(network, 1, max_seq_len=length)
    assert planned._activation_bytes(0, recomputed=False) == pytest.approx(peak, rel=0.25)
    assert budget.spare_bytes / budget.activations == pytest.approx(peak, rel=0.25)


@pytest.mark.models
@pytest.mark.parametrize(
    ("family", "modules"),
    [("gpt_oss", "all-linear"), ("gpt_oss", []), ("qwen3_moe", "all-linear"), ("qwen3_moe", [])],
    ids=str,
)
def test_a_lora_config_adapts_the_same_weights_as_in_peft(tiny_model, tmp_path, family, modules):
    options = {"r": 2, "target_modules": modules, "target_parameters": ["experts.down_proj"]}
    settings = {"model.name": str(tiny_model(family)), "model.lora.rank": LoraConfig(**options)}
    settings |= in_memory.save_model_objects(settings, tmp_path)
    ours = tiny.make_module(family)
    lora.add_adapter(ours, schema.LoraConfig(rank=2, targets=settings["model.lora.targets"]), 0)
    theirs = get_peft_model(tiny.make_module(family), LoraConfig(**options))
    assert [x.shape for x in trained(ours)] == [x.shape for x in trained(theirs)]


@pytest.mark.models
@pytest.mark.parametrize("modules", ["all-linear", ["q_proj"], []], ids=str)
def test_an_adapter_with_target_parameters_is_continued(train, save, tmp_path, modules):
    _, plain = save("gpt_oss")
    matrices = ["1.mlp.experts.gate_up_proj", "down_proj"]
    options = {"target_modules": modules, "target_parameters": matrices}
    model = get_peft_model(stock.load(plain), LoraConfig(r=2, init_lora_weights=False, **options))
    model.save_pretrained(tmp_path / "adapter")
    run = train({"train.steps": 1, "train.lr": 1e-9}, model=tmp_path / "adapter")
    logits = stock.load(run.model_dir)(TOKENS).logits
    assert stock.distance(logits, model(TOKENS).logits) < 1e-5


@pytest.mark.models
@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt_oss", {"rollout.engine": "vllm"}, "MXFP4 checkpoint cannot be sent trained"),
        ("deepseek_v4_base", {"rollout.engine": "vllm"}, "DeepSeek-V4's format"),
        ("gpt_oss", EXPERT_LORA | {"model.quantize": "nf4"}, "quantizing twice"),
        ("deepseek_v4", {"parallel.tensor": 2}, "`parallel.tensor` cannot be 2"),
        ("deepseek_v4", {"parallel.pipeline": 2}, "only `parallel.data` and `parallel.expert`"),
        ("deepseek_v4", EXPERT_LORA | {"model.lora.targets": ["o_a_proj", "q_a_proj"]}, "plain"),
        ("gpt_oss", EXPERT_LORA | {"model.lora.targets": ["all-linear", "q_proj"]}, "only with"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(train, save, family, settings, message):
    with pytest.raises(UserError, match=message):
        train(settings, model=save(family)[0])


W1, BLOCKS = "layers.1.ffn.experts.0.w1", "model.layers.0.mlp.experts.down_proj"


@pytest.mark.models
@pytest.mark.parametrize(
    ("family", "damage", "message"),
    [
        ("deepseek_v4", lambda t: t.pop(f"{W1}.scale"), "is FP4, and there is no scale"),
        ("deepseek_v4", lambda t: t[f"{W1}.scale"].resize_(16, 5), r"should be \[32, 5\]"),
        ("deepseek_v4", lambda t: t.pop("layers.0.ffn.gate.tid2eid"), "lack 1 of its weights"),
        ("gpt_oss", lambda t: t.pop(f"{BLOCKS}_blocks"), "has no weight"),
        ("gpt_oss", lambda t: t[f"{BLOCKS}_scales"][0].fill_(255), "not finite"),
    ],
)
def test_a_damaged_checkpoint_is_an_error(save, family, damage, message):
    model, _ = save(family)
    damage(tensors := {name: x.clone() for name, x in fp8.tensors(model).items()})
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(UserError, match=message):
        load(model)
