"""Tests `burnish verl` on the GRPO and DAPO option lists of AWS's recipe, and on single options."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import burnish
from burnish import UserError
from burnish.config.keys import flatten
from burnish.config.load import config_tree
from burnish.rewards.builtin.verl import BySource
from burnish.tools.verl.keys import ACTOR, ROLLOUT
from burnish.tools.verl.translate import translate
from tests.support import parts, shared, tiny

REQUIRED_OPTIONS = ["actor_rollout_ref.model.path=a/b", "data.train_files=a.parquet"]


def listed(name):
    return shared.path(f"verl/{name}.txt").read_text().split()


def translated(arguments):
    return flatten(config_tree(translate(arguments)))


def assert_has(found, expected):
    assert {key: found[key] for key in expected} == expected


def test_the_grpo_list(monkeypatch):
    monkeypatch.setattr("burnish.tools.verl.translate.find_spec", lambda name: True)
    expected = {
        "reward": "verl",
        "algorithm.name": "grpo",
        "algorithm.kl_coef": 0.001,
        "algorithm.kl_estimator": "k3",
        "algorithm.kl_clamp": 10,
        "algorithm.dual_clip": 3,
        "data.overlong": "drop",
        "rollout.prompts_per_step": 32,
        "rollout.samples_per_prompt": 2,
        "rollout.engine": "vllm",
        "engine.gpus": 2,
        "engine.options": {"gpu-memory-utilization": 0.6},
        "train.minibatches": 2,
        "train.passes": 2,
        "train.weight_decay": 0.01,
        "parallel.data": 32,
        "placement.ray": "auto",
        "run.dir": "/fsx/verl/ckpts/GRPO/GRPO-Qwen3-8B",
    }
    assert_has(translated(listed("grpo")), expected)


def test_engine_kwargs_become_flags(monkeypatch):
    monkeypatch.setattr("burnish.tools.verl.translate.find_spec", lambda name: True)
    options = f"""{ROLLOUT}.name=vllm +{ROLLOUT}.engine_kwargs.sglang.kv_cache_dtype=fp8
        +{ROLLOUT}.engine_kwargs.vllm.compilation_config.cudagraph_mode=FULL
        +{ROLLOUT}.engine_kwargs.vllm.compilation_config.cudagraph_capture_sizes=[4,8]"""
    assert translated([*REQUIRED_OPTIONS, *options.split()])["engine.options"] == {
        "compilation_config": {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 8]},
        "gpu-memory-utilization": 0.5,
    }


def test_the_dapo_list(command, tmp_path):
    status, out, errors = command("verl", *listed("dapo"), "--print")
    assert (status, errors.count("Not needed"), errors.count(f"{ACTOR}.use_dynamic_bsz")) == (
        0,
        1,
        1,
    )
    assert "vllm is not installed, so the built-in sampler is used" in errors
    (tmp_path / "same.yaml").write_text(out)
    assert command("config", "same.yaml")[1] == out
    expected = {
        "algorithm.name": "dapo",
        "algorithm.clip_high": 0.28,
        "algorithm.dual_clip": 10,
        "algorithm.overlong_buffer": 512,
        "algorithm.max_rounds": 120,
        "data.cut_from": "start",
        "train.passes": 1 / 12,
        "train.warmup_steps": 10,
        "eval.top_p": 0.7,
        "parallel.data": 4,
        "parallel.context": 8,
        "parallel.offload": "optimizer",
    }
    assert_has(flatten(yaml.safe_load(out)), expected)


@pytest.fixture
def answering_model(tmp_path):
    """A tiny model with whole answers as tokens, so that verl's rewards sometimes accept it."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"\n{start} {n}\n" for start in ("####", "Answer:") for n in (1, 2)])
    return tiny.save_model(
        tmp_path / "model", tokenizer=tokenizer, vocab_size=len(tokenizer), initializer_range=0.02
    )


@pytest.mark.parametrize(
    ("name", "column", "source", "steps"),
    [("grpo", "question", "openai/gsm8k", 4), ("dapo", "prompt", "math_dapo", 2)],
)
def test_each_list_trains(command, answering_model, tmp_path, name, column, source, steps):
    rows = [
        {
            column: [{"role": "user", "content": f"what is {n}?"}],
            "data_source": source,
            "reward_model": {"style": "rule", "ground_truth": str(1 + n % 2)},
        }
        for n in range(17)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    changes = f"""data.train_files=rows.parquet data.val_files=[rows.parquet]
        trainer.default_local_dir=run
        actor_rollout_ref.model.path={answering_model} trainer.nnodes=1 trainer.n_gpus_per_node=1
        data.train_batch_size=8 data.gen_batch_size=8 {ACTOR}.ppo_mini_batch_size=4 {ROLLOUT}.n=4
        data.max_prompt_length=32 data.max_response_length=24 reward_model.overlong_buffer.len=8"""
    status, _, errors = command("verl", *listed(name), *changes.split())
    assert (status, "Running on the CPU" in errors) == (0, True), errors
    metrics = burnish.Run(tmp_path / "run").metrics
    assert len(metrics) == 1 + steps
    assert all(step["grad_norm"] > 0 and step["reward/failed"] == 0 for step in metrics[1:])
    assert "nothing is trained" in command("verl", *listed(name), *changes.split())[2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            "",
            {
                "algorithm.name": "ppo",
                "critic.value_clip": 0.5,
                "rollout.prompts_per_step": 1024,
                "train.minibatches": 4,
                "train.passes": 30,
                "run.dir": "checkpoints/verl_examples/gsm8k",
            },
        ),
        ("trainer.total_training_steps=7", {"train.steps": 7, "train.passes": None}),
        (f"{ACTOR}.policy_loss.loss_mode=gspo", {"algorithm.aggregation": "sequence_mean"}),
        (
            r"""data.apply_chat_template_kwargs={a:'b,c:d',e:"\boxed",f:none,g:False}""",
            {"data.template_kwargs": {"a": "b,c:d", "e": r"\boxed", "f": "none", "g": False}},
        ),
        ("trainer.critic_warmup=3", {"critic.warmup_steps": 2}),
        (
            f"--config-name ppo_megatron_trainer.yaml {ACTOR}.strategy=megatron trainer.nnodes=4 "
            + " ".join(
                f"{ACTOR}.megatron.{axis}_parallel_size=2"
                for axis in (
                    "tensor_model",
                    "pipeline_model",
                    "virtual_pipeline_model",
                    "context",
                    "expert_model",
                )
            ),
            {"parallel.data": 4, "parallel.sequence": True}
            | {
                f"parallel.{x}": 2
                for x in ("tensor", "pipeline", "virtual_stages", "context", "expert")
            },
        ),
        (
            "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.scale=2",
            {"reward": [{"name": "r.py:compute_score", "weight": 1, "scale": 2}]},
        ),
        ("reward.custom_reward_function={path:r.py,name:f}", {"reward": "r.py:f"}),
        (
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive",
            {
                "algorithm.kl_in": "reward",
                "algorithm.kl_estimator": "k1",
                "algorithm.kl_target": 0.1,
            },
        ),
        (
            f"algorithm.adv_estimator=grpo {ROLLOUT}.n=4 algorithm.norm_adv_by_std_in_grpo=False "
            f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm {ACTOR}.policy_loss.loss_mode=gspo",
            {
                "algorithm.scale": False,
                "algorithm.aggregation": "sequence_mean",
                "algorithm.loss": "gspo",
            },
        ),
        (
            "trainer.logger=['console','wandb'] trainer.experiment_name=007 "
            "trainer.default_local_dir=a:b/${trainer.experiment_name}",
            {"monitor.loggers": ["wandb"], "monitor.name": "007", "run.dir": "a:b/007"},
        ),
        (f"{ACTOR}.fsdp_config.fsdp_size=4 reward_model.enable=False", {"parallel.shards": 4}),
        (
            "actor_rollout_ref.model.lora_rank=8 critic.model.lora_rank=8",
            {"model.lora.rank": 8, "model.lora.alpha": 16},
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_options(options, expected):
    assert_has(translated([*REQUIRED_OPTIONS, *options.split()]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("a.b=1 c.d=2", "\n  a.b\n  c.d"),
        ("algorithm.use_pf_ppo=True", "can only be False"),
        ("algorithm.adv_estimatr=grpo", "did you mean `adv_estimator`"),
        (f"{ACTOR}.policy_loss.loss_mode=clip_cov", "Burnish has only: vanilla"),
        ("algorithm.adv_estimator=opo", "Burnish has only: gae, grpo"),
        (f"algorithm.use_kl_in_reward=True {ACTOR}.use_kl_loss=True", "one KL term"),
        (f"{ACTOR}.ppo_mini_batch_size=100", "must divide `data.train_batch_size`"),
        ("data.train_batch_size=many", "should be a whole number"),
        ("critic.model.path=c/d", "must be the actor's"),
        (f"{ACTOR}.megatron.tensor_model_parallel_size=3", "a multiple of 3 devices"),
        ("trainer.default_local_dir=${now:%Y}", "Cannot fill in"),
        ("--config-name=mine", "a config of yours"),
        (f"{ROLLOUT}.temperature=-1", "The translated config is invalid"),
    ],
)
def test_unsupported_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        translate([*REQUIRED_OPTIONS, *options.split()])


@pytest.mark.parametrize(
    ("source", "response", "answer", "reward"),
    [
        ("openai/gsm8k", "#### 1,000", "1000", 1),
        ("openai/gsm8k", r"\boxed{5}", "5", 0),
        ("aime2024", "Answer: 5", "5", {"reward": 1, "acc": True}),
        ("math_dapo", r"\boxed{5}", "5", {"reward": -1, "acc": False}),
        ("lighteval/MATH", r"\boxed{x = \dfrac12}", "0.5", 1),
        ("lighteval/MATH", r"\boxed{\left(\sqrt3, .5\right)\text{ cm}}", r"(\sqrt{3},0.5)", 1),
        ("lighteval/MATH", r"$\boxed 3/4$", r"\frac{3}{4}", 1),
        ("lighteval/MATH", r"\boxed{0.25}", r"\frac{1}{4}", 0),
        ("hiyouga/geometry3k", r"<think>a</think> \boxed{\frac{1}{2}}", "0.5", 1),
        ("hiyouga/geometry3k", r"\boxed{0.5}", "0.5", 0.9),
        ("hiyouga/geometry3k", r"<think>a</think> \boxed{2} or 0.5", "0.5", 0.1),
        ("hiyouga/geometry3k", "The answer is 0.5", "0.5", 0),
        ("numina_olympiads", r"\boxed{0.25}", r"\frac{1}{4}", 1),
    ],
)
def test_the_reward_of_each_source(source, response, answer, reward):
    given = {"response": response, "finish": "stop", "prompt_text": ""}
    grade = BySource()(answer, {"data_source": source}, **given)
    assert ({"reward": grade.reward, **grade.metrics} if grade.metrics else grade.reward) == reward


def test_a_source_with_no_rule_is_refused(train, tmp_path):
    file = parts.write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "p", "answer": 1, "data_source": "x"}]
    )
    with pytest.raises(UserError, match="no rule for the source `x`"):
        train(data=file, reward="verl")


def test_passes_become_steps(small_run):
    run = burnish.train(
        **{k: v for k, v in small_run.items() if k != "train.steps"}, train={"passes": 1.5}
    )
    assert len(run.metrics) == 1 + 4  # of ten tasks, three a step
    assert len(burnish.train(run.dir, train={"passes": 2}).metrics) == 1 + 6


def test_a_folder_with_verl_checkpoints_is_refused(tmp_path):
    (tmp_path / "global_step_5").mkdir()
    with pytest.raises(UserError, match="verl's own checkpoints"):
        translate([*REQUIRED_OPTIONS, f"trainer.default_local_dir={tmp_path}"])
