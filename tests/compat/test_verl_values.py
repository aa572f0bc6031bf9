"""`burnish verl` gives verl's results, or refuses.

The losses, gradients and learning rates here were computed in float64 by verl's own functions, in
`core_algos.py`, `rollout_corr_helper.py` and `torch_functional.py` at commit 1dda039b9.
"""

import itertools
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from burnish import UserError
from burnish.algorithms.advantages import Scorers, compute_advantages
from burnish.algorithms.algorithm import Algorithm
from burnish.algorithms.correction import mean_importance_weight
from burnish.algorithms.losses import estimate_kl
from burnish.algorithms.objective import make_examples, policy_loss
from burnish.config.algorithm import AlgorithmConfig
from burnish.config.keys import flatten
from burnish.launch.start import with_steps
from burnish.learner.optimizer import learning_rate
from burnish.tools.verl.keys import (
    ACTOR,
    CORRECTION,
    DISTILLATION_LOSS,
    MODEL,
    ROLLOUT,
    TRANSFORMER,
)
from burnish.tools.verl.translate import translate
from burnish.types import ExampleSegments, Grade, LossInputs, Scores
from tests.support import parts

GRPO = f"{MODEL}.path=a/b data.train_files=a.parquet algorithm.adv_estimator=grpo {ROLLOUT}.n=3"
PPO = "algorithm.adv_estimator=gae"
KL_LOSS = f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_coef=0.1"
KL_REWARD = "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.1"
UNSCALED = "algorithm.norm_adv_by_std_in_grpo=False"
OVERLONG = "+reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:64,penalty_factor:0.5}"
LOSS = f"{ACTOR}.policy_loss.loss_mode"
BYPASS = f"{CORRECTION}.bypass_mode=True"
REINFORCE = f"{BYPASS} {CORRECTION}.loss_type=reinforce"
REJECT = f"{CORRECTION}.rollout_rs=token_k1 {CORRECTION}.rollout_rs_threshold=2"
GDPO = "algorithm.adv_estimator=gdpo +algorithm.gdpo_reward_keys=[a,b]"
DISTILL = (
    "distillation={enabled:true,teacher_models:{teacher_model:{model_path:c/d}}} "
    f"{DISTILLATION_LOSS}={{loss_mode:k1,use_policy_gradient:true,use_task_rewards:false}}"
)
REPLAY = f"{ACTOR}.megatron.router_replay.mode=R3"
Z_LOSS, AUX_LOSS = (f"+{TRANSFORMER}.moe_{name}_loss_coeff=0.01" for name in ("z", "aux"))
MEGATRON_LORA = f"model_engine=megatron {MODEL}.lora={{rank:8,lora_A_init_method:kaiming}}"
REWARD_MODEL = "reward.reward_model={enable:true,model_path:c/d}"
FILTER = "algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc"

# One group of three responses. The third and fifth tokens have a k3 far above 10.
LENGTHS, REWARDS, GREEDY_REWARD = [1, 3, 2], [1.0, 0.0, 0.25], 0.5
LOGPROBS = [-1.0, -0.5, -6.0, -2.0, -0.1, -1.5]
OLD_LOGPROBS = [-1.1, -2.0, -5.5, -2.1, -0.4, -1.4]
REFERENCE_LOGPROBS = [-1.2, -0.4, -1.0, -2.5, -12.0, -1.0]


def config_of(options):
    return translate(f"{GRPO} {options}".split())


class FixedScorer:
    def __init__(self, logprobs):
        self.by_length = {len(x): x for x in torch.tensor(logprobs).split(LENGTHS)}

    def score(self, trajectories):
        return [Scores(self.by_length[len(t.logprobs)], None) for t in trajectories]


def loss_and_gradient(config):
    algorithm, kl_coef = Algorithm(config.algorithm, config.critic, {}), config.algorithm.kl_coef
    trajectories = [
        replace(parts.make_trajectory(response=[9] * len(old)), logprobs=tuple(old.tolist()))
        for old in torch.tensor(OLD_LOGPROBS).split(LENGTHS)
    ]
    group = replace(parts.make_group(trajectories, REWARDS), greedy_reward=GREEDY_REWARD)
    grades = (Grade(a, {"a": a, "b": b}) for a, b in zip(REWARDS, [1, 3, 2], strict=True))
    group = replace(group, episodes=[replace(x, grade=next(grades)) for x in group.episodes])
    scorers = Scorers(reference=FixedScorer(REFERENCE_LOGPROBS))
    assessed, _ = compute_advantages([group], algorithm, scorers, kl_coef)
    examples = make_examples(assessed, algorithm, config.rollout.max_new_tokens)
    signals = LossInputs(*map(torch.cat, zip(*(e.signals for e in examples), strict=True)))
    logprob = torch.tensor(LOGPROBS, requires_grad=True)
    settings = {
        "algorithm": algorithm,
        "on_policy": False,
        "kl_coef": kl_coef,
        "tokens": len(logprob),
    }
    settings["mean_correction"] = mean_importance_weight(
        assessed, FixedScorer(LOGPROBS), config.algorithm
    )
    loss = policy_loss(
        Scores(logprob, logprob * 0), signals, ExampleSegments(LENGTHS), **settings
    ).loss
    loss.backward()
    return [loss.item(), *logprob.grad.tolist()]


@pytest.mark.parametrize(
    ("options", "loss", "gradient"),
    [
        ("", 0.56843, [-0.20646, 0, 0, 0.14747, 0.07205, 0.0483]),
        (KL_LOSS, 0.90641, [-0.20344, -0.00175, 0, 0.15403, 0.07205, 0.03748]),
        (
            f"{KL_LOSS} {ACTOR}.kl_loss_type=mse {ACTOR}.loss_agg_mode=seq-mean-token-sum",
            3.92286,
            [-0.40626, -0.00333, -0.16667, 0.31161, 0.54077, 0.07993],
        ),
        (
            f"{KL_LOSS} {ACTOR}.kl_loss_type=kl {ACTOR}.loss_agg_mode=seq-mean-token-mean",
            0.28934,
            [-0.37959, 0.01111, 0.01111, 0.10943, 0.08872, 0.06496],
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=gspo {ACTOR}.loss_agg_mode=token-mean",
            0.09014,
            [-0.41293, 0.12836, 0.12836, 0.12836, 0.05899, 0.05899],
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10",
            -0.73301,
            [-0.20646, 0.16013, 0.08094, 0.14747, 0.06405, 0.0483],
        ),
        (
            f"{ACTOR}.clip_ratio=0.5 {ACTOR}.clip_ratio_low=null {ACTOR}.clip_ratio_high=null",
            0.54261,
            [-0.20646, 0, 0.08094, 0.14747, 0.07205, 0.0483],
        ),
        (f"{ACTOR}.clip_ratio=0.5", 0.56843, [-0.20646, 0, 0, 0.14747, 0.07205, 0.0483]),
        (
            f"{UNSCALED} {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm "
            f"{ACTOR}.loss_scale_factor=512",
            0.00116,
            [-0.00042, 0, 0, 0.0003, 0.00015, 0.0001],
        ),
        (f"{UNSCALED} {KL_REWARD}", 0.10838, [-0.13999, 0, -0.03437, -0.06263, 0.24747, 0.16589]),
        (
            f"algorithm.adv_estimator=rloo {KL_REWARD} algorithm.kl_penalty=low_var_kl",
            0.98511,
            [-0.36844, 0, 0, 0.25097, 0.14348, 0.09618],
        ),
        (
            f"algorithm.adv_estimator=reinforce_plus_plus {KL_REWARD} algorithm.gamma=0.9",
            0.09283,
            [-0.22291, 0, -0.03146, 0.07319, 0.39101, -0.01775],
        ),
        (
            "algorithm.adv_estimator=reinforce_plus_plus_baseline",
            0.17102,
            [-0.35669, 0, 0, 0.1189, 0, 0],
        ),
        (
            f"algorithm.adv_estimator=remax {KL_REWARD} algorithm.gamma=0.9",
            0.3471,
            [-0.09026, 0, 0, 0.09947, 0.30822, 0.03167],
        ),
        (
            f"{LOSS}=gspo {KL_LOSS}",
            0.42812,
            [-0.40991, 0.12661, 0.12836, 0.13492, 0.05899, 0.04818],
        ),
        (
            f"{LOSS}=sapo {ACTOR}.tau_neg=2",
            -0.3352,
            [-0.41179, 0.00151, 0.0464, 0.09724, 0.0639, 0.04786],
        ),
        (
            f"{LOSS}=dppo_tv "
            f"{ACTOR}={{clip_ratio_low:0.001,clip_ratio_high:0.05,clip_ratio_c:1.2}}",
            -0.17495,
            [-0.20646, 0.16013, 0, 0.14747, 0.06405, 0],
        ),
        (
            f"{LOSS}=dppo_kl {ACTOR}={{clip_ratio_low:0.0001,clip_ratio_high:0.01}}",
            -0.29585,
            [-0.20646, 0.40032, 0, 0.14747, 0.07205, 0],
        ),
        (
            f"{LOSS}=geo_mean {KL_LOSS} {ACTOR}={{clip_ratio_low:0.4,clip_ratio_high:0.05}}",
            0.46131,
            [0.00302, 0.13096, 0, 0.13927, 0.05899, 0.04818],
        ),
        (
            f"{LOSS}=gpg algorithm.adv_estimator=gpg",
            -0.80625,
            [-0.14583, 0.10417, 0.10417, 0.10417, 0.04167, 0.04167],
        ),
        (
            f"{GDPO} +algorithm.gdpo_reward_weights=[1,0.5]",
            0.1059,
            [-0.37587, 0, 0, 0.07137, 0.09879, 0.06622],
        ),
        (
            f"algorithm.adv_estimator=rloo {REINFORCE} "
            f"{CORRECTION}={{rollout_is:sequence,rollout_is_batch_normalize:true}}",
            -1.17258,
            [-0.11175, 0.14446, 0.14446, 0.14446, 0.03529, 0.03529],
        ),
        (
            f"{REINFORCE} {CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=0.8_1.25",
            -0.16093,
            [-0.20646, 0, 0, 0.14747, 0, 0.0483],
        ),
        (
            f"{BYPASS} {CORRECTION}.rollout_rs='token_k1,seq_max_k3' "
            f"{CORRECTION}.rollout_rs_threshold='0.8_1.7,2'",
            0.14409 * 4 / 6,  # verl's trainer divides by all six tokens, and not the four kept.
            [x * 4 / 6 for x in (-0.3097, 0, 0, 0.22121, 0, 0.07244)],
        ),
    ],
)
def test_the_loss_and_gradient_are_verls(options, loss, gradient):
    assert loss_and_gradient(config_of(options)) == pytest.approx([loss, *gradient], abs=1e-5)


def test_only_a_translated_run_clamps_k3():
    logprob, reference = torch.tensor([-6.0]), torch.tensor([-1.0])
    assert estimate_kl(logprob, reference, config_of(KL_LOSS).algorithm).item() == 10
    unclamped = estimate_kl(logprob, reference, AlgorithmConfig(kl_coef=0.1))
    assert unclamped.item() == pytest.approx(142.41316)  # exp(5) - 5 - 1


@pytest.mark.parametrize(
    ("optim", "rates"),
    [
        ("lr_warmup_steps:2", [0, 0.5, 1, 1, 1, 1]),
        (
            "lr_warmup_steps_ratio:0.4,lr_scheduler_type:cosine,warmup_style:null,min_lr_ratio:0.1",
            [0, 0.5, 1, 0.8682, 0.55, 0.2318],
        ),
    ],
)
def test_the_learning_rates_are_verls(optim, rates):
    train = config_of(f"trainer.total_training_steps=6 {ACTOR}.optim={{lr:1,{optim}}}").train
    assert [learning_rate(train, step) for step in range(1, 7)] == pytest.approx(rates, abs=1e-5)


@pytest.mark.parametrize(("limit", "steps"), [(4, 4), (50_000, 6)])
def test_the_run_ends_at_the_first_of_steps_and_epochs(limit, steps):
    config = config_of(
        f"trainer.total_training_steps={limit} trainer.total_epochs=2 data.train_batch_size=8"
    )
    assert with_steps(config, tasks=30).train.steps == steps


def test_a_decay_that_the_epochs_would_cut_short_is_refused():
    config = config_of(f"trainer.total_training_steps=99 {ACTOR}.optim.lr_scheduler_type=cosine")
    with pytest.raises(UserError, match="after 30 steps"):
        with_steps(config, tasks=1024)


@pytest.mark.parametrize(("scope", "norm_factor"), [("matrices", 1), ("all", 0.95)])
def test_weight_decay_reaches_norms_only_if_asked(train, small_run, scope, norm_factor):
    settings = {"steps": 1, "lr": 0.1, "weight_decay": 0.5, "weight_decay_on": scope}
    run = train({f"train.{k}": v for k, v in settings.items()}, reward=lambda response: 1.0)
    before = load_file(f"{small_run['model']}/model.safetensors")
    after = load_file(run.dir / "model" / "model.safetensors")
    for name, factor in [("model.norm.weight", norm_factor), ("model.embed_tokens.weight", 0.95)]:
        torch.testing.assert_close(after[name], before[name] * factor)


@pytest.mark.parametrize(("metric", "kept"), [("reward", 3), ("acc", 1)])
def test_dynamic_sampling_compares_the_chosen_metric(train, metric, kept):
    calls = itertools.count()

    def reward(response, answer):
        """Every score differs, but `acc` differs only within the first task's group."""
        number = next(calls)
        return {"score": number, "acc": answer == 0 and number % 2}

    algorithm = {"dynamic_sampling": True, "dynamic_metric": metric, "max_rounds": 1}
    settings = {"train.steps": 1, "data.shuffle": False, "data.val_fraction": 0}
    run = train(settings, algorithm=algorithm, reward=reward)
    assert run.metrics[-1]["sampling/kept"] == kept


def test_a_dynamic_metric_that_the_reward_does_not_return_is_refused(train):
    algorithm = {"dynamic_sampling": True, "dynamic_metric": "acc"}
    with pytest.raises(UserError, match="returned only these metrics: accuracy"):
        train(algorithm=algorithm, reward=lambda response: {"score": len(response), "accuracy": 1})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=4", {"parallel.context": 4}),
        (
            f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=4 "
            f"{ACTOR}.ulysses_sequence_parallel_size=2",
            {"parallel.context": 2, "parallel.data": 4},
        ),
        (
            f"{ROLLOUT}.val_kwargs={{temperature:0.6,top_p:0.7,n:4}}",
            {"eval.temperature": 0.6, "eval.top_p": 0.7, "eval.samples_per_prompt": 4},
        ),
        (f"{ROLLOUT}.val_kwargs.do_sample=True", {"eval.temperature": 0}),
        (
            f"{OVERLONG} reward.reward_manager.name=dapo",
            {"algorithm.overlong_buffer": 64, "algorithm.overlong_penalty": 0.5},
        ),
        (f"{OVERLONG} reward.reward_manager.name=naive", {"algorithm.overlong_buffer": None}),
        (f"{ACTOR}.fsdp_config.qat={{enable:false,mode:w4a4}}", {"train.weight_decay_on": "all"}),
        (
            f"{ACTOR}.strategy=fsdp2 {ACTOR}.megatron.param_offload=False",
            {"train.weight_decay_on": "all"},
        ),
        ("model_engine=megatron", {"train.weight_decay_on": "matrices"}),
        ("--config-name=ppo_megatron_trainer", {"train.weight_decay_on": "matrices"}),
        (
            f"algorithm.adv_estimator=rloo {ROLLOUT}.n=1",
            {"algorithm.estimator": "returns", "algorithm.whiten": False},
        ),
        (f"{FILTER} {LOSS}=sapo", {"algorithm.name": "dapo", "algorithm.dual_clip": None}),
        (f"{BYPASS} {CORRECTION}.rollout_is=token", {"algorithm.correction": "none"}),
        (
            f"{DISTILL} {DISTILLATION_LOSS}.loss_max_clamp=10 {KL_LOSS} data.train_batch_size=256",
            {"algorithm.teacher": "c/d", "algorithm.teacher_clamp": 10, "algorithm.kl_coef": 0},
        ),
        (f"{REPLAY} {ROLLOUT}.enable_rollout_routing_replay=True", {"moe.replay": True}),
        (
            f"{MEGATRON_LORA} {MODEL}.lora.type=canonical_lora "
            f"{MODEL}.lora.target_modules=[linear_fc1_gate,linear_fc1_up]",
            {"model.lora.alpha": 32, "model.lora.targets": ("gate_proj", "up_proj")},
        ),
        (
            f"data.image_key=images {ACTOR}.megatron.tensor_model_parallel_size=2",
            {"model.vision": "trained", "parallel.tensor": 1, "parallel.data": 8},
        ),
        (f"data.image_key=images {ACTOR}.freeze_vision_tower=True", {"model.vision": "frozen"}),
        (f"{ACTOR}.grad_clip=0.5", {"train.max_grad_norm": 0.5}),
        (f"{FILTER} reward.custom_reward_function.path=r.py", {"algorithm.dynamic_metric": "acc"}),
        (
            f"{PPO} {ACTOR}.optim.lr_warmup_steps=5 critic.optim.lr_warmup_steps=5 "
            f"{ACTOR}.loss_agg_mode=seq-mean-token-sum critic.loss_agg_mode=token-mean",
            {"train.warmup_steps": 5, "algorithm.aggregation": "sequence_sum"},
        ),
    ],
)
def test_settings(options, expected):
    found = flatten(config_of(options).model_dump())
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{ROLLOUT}.top_p=0.9", "rollout.top_p`: verl trains on log-probs over the whole"),
        (f"{ROLLOUT}.top_k=20", "rollout.top_k`: verl trains on log-probs over the whole"),
        (f"{ROLLOUT}.val_kwargs={{temperature:1,do_sample:false}}", "do_sample=False"),
        (f"{ROLLOUT}.max_model_len=600", "Raise it to 1024"),
        (f"{BYPASS} {CORRECTION}.loss_type=reinforce trainer.use_v1=True", "bypass mode ignores"),
        (
            f"{CORRECTION}={{rollout_rs:token_k1,rollout_rs_threshold:2}} trainer.use_v1=False",
            "token mean leaves out",
        ),
        (f"{ACTOR}.fsdp_config.qat.enable=True", "quantization-aware"),
        (f"{ACTOR}.fsdp_config={{qat:{{enable:true}}}}", "quantization-aware"),
        (f"{ACTOR}.qat.enable=True", "quantization-aware"),
        ("actor_rollout_ref.ref.megatron.qat.enable=True", "quantization-aware"),
        ("critic.fsdp.qat.enable=True", "quantization-aware"),
        (f"{ACTOR}.fsdp_config.model_dtype=bf16", "in float32"),
        (f"{ROLLOUT}.dtype=float16", "one precision"),
        ("actor_rollout_ref.ref.megatron.dist_checkpointing_path=other", "loads weights only"),
        (f"{ACTOR}.fsdp_config.a_future_option=1", "may change the result"),
        (f"{ACTOR}.checkpoint.load_contents=[model]", "may change the result"),
        (OVERLONG, "Name the manager"),
        (KL_REWARD, "standard deviation"),
        (
            f"{ACTOR}={{loss_agg_mode:seq-mean-token-sum-norm,loss_scale_factor:9}}",
            "loss_scale_factor=512",
        ),
        (f"{LOSS}=sapo +{ACTOR}.policy_loss.tau_neg=2", "can only be 1.05"),
        (f"{LOSS}=geo_mean {CORRECTION}.rollout_is=token", "averages a response's token weights"),
        (f"{GDPO} +algorithm.gdpo_reward_weights=[1]", "for each, or none"),
        (f"{GDPO} {KL_REWARD}", "not translated for GDPO"),
        (f"{CORRECTION}={{rollout_is:token,rollout_is_threshold:0.5_5.0}}", "1 over its upper"),
        (f"{CORRECTION}.rollout_rs=token_k1", "should be a number above 0"),
        (f"{REJECT} {PPO}", "out of this estimator's statistics"),
        (f"{REJECT} {LOSS}=gspo", "leaves out rejected tokens"),
        (f"{REJECT} {BYPASS} {KL_LOSS}", "keeps the KL loss"),
        (f"{REINFORCE} {LOSS}=cispo", "a loss of its own"),
        (DISTILL, "in each update"),
        (f"{DISTILL} {ROLLOUT}.temperature=0.7", "at a temperature of 1"),
        (f"{DISTILL} {DISTILLATION_LOSS}.use_task_rewards=True", "must be False"),
        (f"{REWARD_MODEL} reward.custom_reward_function.path=r.py", "only as a classifier"),
        (REPLAY, "enable_rollout_routing_replay=True"),
        (f"{ACTOR}.megatron.router_replay.mode=R2", "only: disabled, R3"),
        (f"{ACTOR}.strategy=fsdp2 {Z_LOSS}", "FSDP backend ignores"),
        (Z_LOSS, "skips the responses whose advantage is 0"),
        (f"{Z_LOSS} {KL_LOSS} {ACTOR}.megatron.dynamic_context_parallel=True", "0.18 divides"),
        (Z_LOSS.replace(ACTOR, "critic"), "critic has no losses"),
        (f"{AUX_LOSS} {ACTOR}.megatron.vanilla_mbridge=True", "does not say Qwen"),
        (f"{AUX_LOSS} +{TRANSFORMER}.moe_router_load_balancing_type=aux_loss", "not Megatron's"),
        (f"{MODEL}.lora.rank=8", "FSDP backend trains no adapter"),
        (f"model_engine=megatron {MODEL}.lora.rank=8", "lora_A_init_method=kaiming"),
        (f"{MEGATRON_LORA} {MODEL}.lora.dropout=0.1", "only plain LoRA"),
        (
            f"{MEGATRON_LORA} {MODEL}.lora={{type:dora,target_modules:[linear_proj]}}",
            "type=canonical_lora",
        ),
        (f"{MODEL}.lora_rank=8 data.image_key=images", "leaves out the vision tower"),
        (f"{MODEL}.lora_rank=8 {MODEL}.exclude_modules=.*mlp.*", "and no other layers"),
        (f"{ROLLOUT}.name=vllm +{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype=fp8", "kv_cache_dtype"),
        (f"{ROLLOUT}.quantization=fp8", "does not quantize"),
        (f"{ACTOR}.grad_clip=0.5 {ACTOR}.optim.clip_grad=2", "are one setting"),
        (
            f"algorithm.rollout_correction.rollout_is=token {ROLLOUT}.calculate_log_probs=False",
            "Remove one",
        ),
        (f"model_engine=megatron {MODEL}.lora_rank=8", "trains no adapter"),
        (f"{PPO} {MODEL}.lora_rank=8", "LoRA settings"),
        (f"{PPO} {ACTOR}.optim.weight_decay=0.1", "differ in weight_decay"),
        (f"{PPO} {ACTOR}.optim.lr_warmup_steps=10", "differ in lr_warmup_steps. "),
        (f"{PPO} {ACTOR}.optim.weight_decay=0", "differ in weight_decay"),
        (f"{PPO} {ACTOR}.loss_agg_mode=seq-mean-token-mean", "value loss is a token mean"),
        (
            f"{PPO} trainer.critic_warmup=3 {ACTOR}.optim.lr_warmup_steps=5 "
            "critic.optim.lr_warmup_steps=5",
            "schedule after",
        ),
        (f"{PPO} {KL_REWARD} algorithm.kl_ctrl.type=adaptive trainer.critic_warmup=3", "adapts"),
        (f"{PPO} {KL_REWARD} algorithm.kl_ctrl={{type:adaptive,horizon:9}}", "3072 responses"),
        (
            "trainer.project_name=${trainer.experiment_name} trainer.experiment_name="
            + "${data.prompt_key}" * 200
            + " data.prompt_key="
            + "${data.truncation}" * 200,
            "more than 20,000 values",
        ),
    ],
    ids=lambda value: value[-40:],
)
def test_what_would_differ_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        config_of(options)
