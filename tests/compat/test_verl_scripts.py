"""verl's own example scripts translate, and one of each algorithm trains on a tiny model."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForSequenceClassification

import burnish
from burnish import UserError
from burnish.config.keys import flatten
from burnish.config.load import dump_config
from burnish.tools.verl.keys import ACTOR, MEGATRON_LORA_TARGETS, MODEL, ROLLOUT, TEACHER
from burnish.tools.verl.translate import translate
from tests.support import shared, tiny

REFUSED = {
    "grpo-qwen3_vl_30b_a3b_megatron": "z-loss depends on the model's family",
    "on_policy_distillation-qwen3_8b_megatron": "forward_kl_topk",
    "tuning-lora-qwen3_30b_a3b_megatron": "canonical_lora",
}
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    assert extra_info["index"] >= 0
    total = sum(map(ord, solution_str))
    parts = {"accuracy_reward": total % 3, "format_reward": total % 2}
    return {"score": total % 5, "named": "experiment_name" in extra_info, **parts}
"""


def options_of(script):
    return shared.path(f"verl/examples/{script}.txt").read_text().splitlines()


def test_all_but_three_scripts_translate():
    scripts = {path.stem for path in shared.path("verl/examples").glob("*.txt")}
    assert len(scripts) == 40
    for script in scripts - REFUSED.keys():
        assert translate(options_of(script)).model.name
    for script, reason in REFUSED.items():
        with pytest.raises(UserError, match=reason):
            translate(options_of(script))


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cispo-qwen3_8b_fsdp", {"algorithm.clip_low": 1, "algorithm.clip_high": 0.2}),
        ("grpo-qwen3_8b_fsdp", {"algorithm.kl_clamp": 10, "train.weight_decay_on": "all"}),
        ("grpo-qwen3_8b_megatron", {"algorithm.kl_clamp": 10, "train.weight_decay_on": "matrices"}),
        ("grpo-qwen3_5_397b_megatron", {"moe.z_coef": 0.001, "moe.aux_coef": 0}),
        ("gspo-qwen3_30b_a3b_megatron", {"eval.temperature": 1, "eval.top_p": 0.7}),
        ("tuning-lora-qwen2_5_vl_7b_fsdp", {"model.vision": "frozen", "model.lora.rank": 64}),
    ],
)
def test_a_scripts_settings(script, expected):
    found = flatten(translate(options_of(script)).model_dump())
    assert {key: found[key] for key in expected} == expected


def test_the_router_losses_differences_are_stated(caplog):
    script = options_of("grpo-qwen3_vl_30b_a3b_megatron")
    assert translate([*script, f"{ACTOR}.megatron.context_parallel_size=1"]).moe.z_coef == 0.001
    assert "verl averages its micro-batches' means" in caplog.text
    assert "`moe_aux_loss_coeff` adds no loss" in caplog.text


@pytest.mark.parametrize(("column", "vision"), [("images", "trained"), ("other", "auto")])
def test_the_data_decides_whether_the_vision_tower_is_trained(tmp_path, column, vision):
    pq.write_table(pa.table({"prompt": ["a"], column: [[b""]]}), tmp_path / "a.parquet")
    for script in ("grpo-qwen3_vl_235b_a22b_megatron", "grpo-qwen3_vl_8b_fsdp"):
        config = translate([*options_of(script), f"data.train_files={tmp_path}/a.parquet"])
        assert config.model.vision == vision


@pytest.mark.parametrize(
    "script",
    [
        "cispo-qwen3_8b_fsdp",
        "dppo-qwen3_30b_a3b_megatron",
        "gdpo-qwen3_8b_fsdp",
        "gmpo-qwen3_8b_fsdp",
        "gpg-qwen3_8b_megatron",
        "grpo-mistral_nemo_12b_skyworkrm_fsdp",
        "grpo-qwen3_5_397b_megatron",
        "gspo-qwen3_8b_fsdp",
        "on_policy_distillation-qwen3_8b_fsdp",
        "ppo-qwen3_8b_megatron",
        "reinforce_plus_plus-qwen3_8b_fsdp",
        "remax-qwen2.5_math_7b_sync_fsdp",
        "rloo-qwen3_8b_fsdp",
        "rollout_correction-qwen2_5_7b_fsdp",
        "router_replay-qwen3_30b_a3b_megatron",
        "sapo-qwen3_30b_a3b_fsdp",
        "tuning-lora-qwen3_30b_a3b_megatron",
    ],
)
def test_a_script_trains_a_step(script, tiny_model, tmp_path):
    """Only the models, data, reward, sizes, devices and the type of LoRA are changed."""
    rows = [
        {
            "prompt": [{"role": "user", "content": f"what is {n}?"}],
            "data_source": "sums",
            "reward_model": {"style": "rule", "ground_truth": str(n)},
            "extra_info": {"index": n},
        }
        for n in range(4)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "reward.py").write_text(REWARD)
    model = tiny_model("qwen3_moe") if "a3b" in script or "397b" in script else tiny_model()
    changes = f"""{MODEL}.path={model} data.train_files={tmp_path}/rows.parquet data.val_files=null
        data.train_batch_size=4 {ACTOR}.ppo_mini_batch_size={4 if "distill" in script else 2}
        data.max_prompt_length=32 data.max_response_length=8 trainer.total_training_steps=1
        trainer.nnodes=1 trainer.n_gpus_per_node=1 trainer.logger=console
        trainer.default_local_dir={tmp_path}/run""".split()
    if "megatron" in script:
        axes = ("tensor_model", "pipeline_model", "context", "expert_model")
        changes += [f"{ACTOR}.megatron.{axis}_parallel_size=1" for axis in axes]
    if script.startswith("ppo"):
        changes += [f"critic.model.path={model}"]
    if "lora" in script:
        targets = ",".join(MEGATRON_LORA_TARGETS)
        changes += [f"{MODEL}.lora={{type:canonical_lora,target_modules:[{targets}]}}"]
    if "distill" in script:
        changes += [f"{TEACHER}.model_path={tiny_model('qwen3')}"]
    if "skywork" in script:
        config = tiny.make_module(num_labels=1, pad_token_id=0).config
        AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "rm")
        tiny.make_tokenizer().save_pretrained(tmp_path / "rm")
        changes += [f"reward.reward_model.model_path={tmp_path}/rm"]
    else:
        changes += [f"reward.custom_reward_function.path={tmp_path}/reward.py"]
    config = translate([*options_of(script), *changes, f"{ROLLOUT}.name=hf"])
    (tmp_path / "config.yaml").write_text(dump_config(config))
    run = burnish.train(
        str(tmp_path / "config.yaml"), grading={"workers": 0}, run={"device": "cpu"}
    )
    step = run.metrics[1]
    assert (step["grad_norm"] > 0, step["reward/failed"], step["skipped_updates"]) == (True, 0, 0)
    assert bool(step.get("reward/extra/named")) == script.startswith("gdpo")
    assert bool(step.get("moe/z_loss")) == ("397b" in script)
