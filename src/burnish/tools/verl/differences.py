"""Compares a translated config with verl's options, for what would train differently."""

from collections.abc import Iterator
from pathlib import Path

from burnish.config.schema import Config
from burnish.tools.verl.keys import ACTOR, CORRECTION, OVERLONG, ROLLOUT, TRANSFORMER
from burnish.tools.verl.options import VerlOptions

_LEGACY = (
    f"{ACTOR}.grad_clip",
    f"{ACTOR}.freeze_vision_tower",
    f"{ACTOR}.router_replay.",
    "critic.grad_clip",
    "data.reward_fn_key",
    "custom_reward_function.",
    "reward_model.",
)
"""Prefixes of options that earlier releases apply, and that verl 0.9 accepts but never reads."""


def find_conflicts(options: VerlOptions, config: Config) -> Iterator[str]:
    """Yield a reason to refuse each combination of options whose result would not be verl's."""
    for check in (_check_sampling, _check_objective, _check_correction, _check_critic):
        yield from check(options, config)
    yield from _check_router_losses(options, config)
    if config.algorithm.teacher:
        yield from _check_distillation(config)


def _check_sampling(options: VerlOptions, config: Config) -> Iterator[str]:
    top_p, top_k = options[f"{ROLLOUT}.top_p"], options[f"{ROLLOUT}.top_k"]
    for name, truncates in (("top_p", top_p != 1), ("top_k", top_k > 0)):
        if truncates:
            yield (
                f"`{ROLLOUT}.{name}`: verl trains on log-probs over the whole vocabulary, and "
                "Burnish renormalizes them over the tokens that sampling keeps. Remove it. For "
                f"Burnish's objective, then set `rollout.{name}` in the config that --print gives."
            )
    if config.eval.temperature and options.written(f"{ROLLOUT}.val_kwargs.do_sample") is False:
        yield (
            f"`{ROLLOUT}.val_kwargs` has do_sample=False and a temperature above 0. verl 0.6 "
            "decodes greedily then, and later releases sample. Set temperature=0 or do_sample=True."
        )
    needed = options["data.max_prompt_length"] + config.rollout.max_new_tokens
    context = options.written(f"{ROLLOUT}.max_model_len")
    if isinstance(context, int) and context < needed:
        yield (
            f"`{ROLLOUT}.max_model_len` is {context}, so verl would shorten the responses to long "
            f"prompts. Raise it to {needed}, or lower `data.max_response_length`."
        )


def _check_objective(options: VerlOptions, config: Config) -> Iterator[str]:
    algorithm, limit = config.algorithm, config.rollout.max_new_tokens
    if _divides_by_limit(config) and options[f"{ACTOR}.loss_scale_factor"] not in (None, limit):
        yield (
            "With seq-mean-token-sum-norm, Burnish divides by `data.max_response_length`. Set "
            f"`{ACTOR}.loss_scale_factor={limit}`."
        )
    if algorithm.kl_in_reward and algorithm.name in ("gdpo", "gpg"):
        yield (
            f"`algorithm.use_kl_in_reward` is not translated for {algorithm.name.upper()}. Use "
            f"`{ACTOR}.use_kl_loss` instead."
        )
    if algorithm.kl_in_reward and algorithm.estimator == "group" and algorithm.scale:
        yield (
            "verl divides a KL in GRPO's reward by the group's standard deviation, and Burnish "
            f"does not. Use `{ACTOR}.use_kl_loss` in place of `algorithm.use_kl_in_reward`, or set "
            "`algorithm.norm_adv_by_std_in_grpo=False`."
        )
    responses = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
    if algorithm.kl_target and algorithm.kl_horizon < responses:
        yield f"`algorithm.kl_ctrl.horizon` must be at least a step's {responses} responses."
    penalty = options[f"{OVERLONG}.enable"] and options[f"{OVERLONG}.penalty_factor"]
    if penalty and options["reward_model.reward_manager"] is None:
        yield (
            "The overlong penalty needs `reward.reward_manager.name=dapo`. verl's `main_ppo` "
            "defaults to the `naive` manager, which ignores the penalty. Name the manager."
        )


def _divides_by_limit(config: Config) -> bool:
    return "constant" in (config.algorithm.aggregation, config.algorithm.regularizer_aggregation)


def _check_correction(options: VerlOptions, config: Config) -> Iterator[str]:
    algorithm, loss_mode = config.algorithm, options[f"{ACTOR}.policy_loss.loss_mode"]
    corrects = algorithm.correction != "none" or algorithm.rejection
    lacks_logprobs = options.written(f"{ROLLOUT}.calculate_log_probs") is False
    if (corrects or algorithm.bypass_mode) and lacks_logprobs:
        yield (
            f"verl cannot apply `{CORRECTION}` with `{ROLLOUT}.calculate_log_probs=False`. Remove "
            "one of them."
        )
    replaces_loss = corrects or options[f"{CORRECTION}.loss_type"] == "reinforce"
    if algorithm.bypass_mode and replaces_loss and loss_mode != "vanilla":
        yield (
            f"With these options, `{CORRECTION}.bypass_mode` has a loss of its own in verl. Turn "
            "it off, or use loss_mode=vanilla."
        )
    use_v1 = options.written("trainer.use_v1")
    if algorithm.bypass_mode and replaces_loss and use_v1:
        yield (
            "With `trainer.use_v1=True`, verl's bypass mode ignores `loss_type`, `rollout_is` and "
            "`rollout_rs`. Remove those, or set `trainer.use_v1=False`."
        )
    if algorithm.loss == "gmpo" and algorithm.correction == "token":
        yield "verl's GMPO loss averages a response's token weights. Use `rollout_is=sequence`."
    if not algorithm.rejection:
        return
    if options["algorithm.adv_estimator"] not in ("grpo", "rloo", "gpg"):
        yield (
            "verl leaves the tokens that `rollout_rs` rejects out of this estimator's statistics, "
            "and Burnish does not. Use grpo, rloo or gpg, or remove `rollout_rs`."
        )
    aggregations = (algorithm.aggregation, algorithm.regularizer_aggregation)
    if use_v1 is False and "token_mean" in aggregations and not algorithm.bypass_mode:
        yield (
            "With `trainer.use_v1=False`, verl's token mean leaves out the tokens that "
            "`rollout_rs` rejects, and Burnish's counts them. Remove one of those options."
        )
    if "sequence_mean" in aggregations and any(
        name.startswith("token") for name in algorithm.rejection
    ):
        yield (
            "verl's mean within a response leaves out rejected tokens, and Burnish's counts them. "
            "Use a `seq_` criterion in `rollout_rs`."
        )
    if algorithm.bypass_mode and algorithm.has_regularizer:
        yield (
            "In bypass mode, verl keeps the KL loss and entropy bonus of rejected tokens, and "
            "Burnish does not. Remove those terms, or `rollout_rs`."
        )


def _check_distillation(config: Config) -> Iterator[str]:
    if config.algorithm.bypass_mode:
        yield f"`{CORRECTION}.bypass_mode` is not translated for distillation. Turn it off."
    if config.rollout.temperature != 1:
        yield (
            "verl's teacher scores at a temperature of 1, and Burnish's at the student's. Set "
            f"`{ROLLOUT}.temperature=1`."
        )
    if config.train.minibatches * config.train.epochs > 1:
        yield (
            "verl recomputes distillation's advantages in each update, and Burnish once in a step. "
            f"Set `{ACTOR}.ppo_mini_batch_size` to `data.train_batch_size`, and `ppo_epochs` to 1."
        )


def _check_router_losses(options: VerlOptions, config: Config) -> Iterator[str]:
    megatron, algorithm = f"{ACTOR}.megatron", config.algorithm
    aux_key, z_key = (f"{TRANSFORMER}.moe_{name}_loss_coeff" for name in ("aux", "z"))
    if not options.megatron:
        for key in (key for key in (aux_key, z_key) if options[key]):
            yield f"verl's FSDP backend ignores `{key}`. Remove it."
        return
    # verl turns load balancing off in Megatron-Bridge. The legacy mbridge decides for each family.
    is_qwen = "qwen" in Path(str(config.model.name)).name.lower()
    if options[aux_key] and options.written(f"{megatron}.vanilla_mbridge") and not is_qwen:
        yield (
            f"With `{megatron}.vanilla_mbridge=True`, the model's family decides whether verl "
            f"applies `{aux_key}`. It does for GLM-4 MoE, with a loss that Burnish does not have, "
            "and not for Qwen. This model's name does not say Qwen, so remove one of those options."
        )
    if not config.moe.z_coef:
        return
    context = options.count(f"{megatron}.context_parallel_size")
    if context > 1 or options.written(f"{megatron}.dynamic_context_parallel"):
        yield (
            "With context parallelism, verl's z-loss depends on the model's family and on "
            "Megatron's version: for Qwen3-VL and Qwen3.5, Megatron-Core 0.18 divides it by the "
            "tensor and context sizes, and 0.19 does not. For the undivided loss, set "
            f"`{megatron}.context_parallel_size=1`, without `dynamic_context_parallel`."
        )
    if not algorithm.has_regularizer:
        yield (
            "Without a KL loss or an entropy bonus, Burnish skips the responses whose advantage is "
            f"0, and verl's z-loss includes them. Remove `{z_key}`. For a z-loss over the other "
            "responses, then set `moe.z_coef` in the config that --print gives."
        )


def _check_critic(options: VerlOptions, config: Config) -> Iterator[str]:
    train = config.train
    if config.algorithm.estimator != "gae":
        return
    if options["critic.loss_agg_mode"] != "token-mean":
        yield (
            "Burnish's value loss is a token mean, and verl's follows the actor's `loss_agg_mode`. "
            "Set `critic.loss_agg_mode=token-mean`."
        )
    if config.critic.warmup_steps and (train.warmup_steps or train.schedule != "constant"):
        yield (
            "verl starts the actor's learning rate schedule after `trainer.critic_warmup`, and "
            "Burnish at the first step. Remove the critic's warm-up, or use a constant rate."
        )
    if config.critic.warmup_steps and config.algorithm.kl_target:
        yield (
            "verl adapts the KL coefficient during `trainer.critic_warmup`, and Burnish does not. "
            "Remove the critic's warm-up, or set `algorithm.kl_ctrl.type=fixed`."
        )


def find_remaining_differences(options: VerlOptions, config: Config) -> Iterator[str]:
    """Yield a warning for each way in which the translated run still differs from verl's."""
    algorithm = config.algorithm
    if legacy := [name for name in options.changed_names() if name.startswith(_LEGACY)]:
        names = ", ".join(legacy)
        yield f"verl 0.9 ignores {names}. Burnish applies them, as earlier verl releases do."
    if config.data.overlong == "cut":
        yield (
            f"an overlong prompt loses the {config.data.cut_from} of its longest message. verl 0.9 "
            "drops its first tokens, chat template included, whatever `data.truncation` is."
        )
    if algorithm.dynamic_sampling:
        yield (
            f"dynamic sampling ends after {algorithm.max_rounds} batches of "
            "`data.train_batch_size` prompts, and the step then trains on the groups that it has."
        )
    if algorithm.kl_target:
        yield "the KL controller reads the mean over tokens, not the mean of the responses' means."
    if algorithm.estimator == "gae":
        yield "the critic's value head starts at zero, not at random values."
    if _divides_by_limit(config) and options[f"{ACTOR}.loss_scale_factor"] is None:
        yield (
            "the loss is divided by `data.max_response_length`, as verl documents. verl 0.9 "
            "divides by each micro-batch's longest response, unless `loss_scale_factor` is set."
        )
    if algorithm.loss == "gmpo":
        yield "GMPO's loss is a mean over the update. verl 0.9 adds up its micro-batches' means."
    replaces_loss = options[f"{CORRECTION}.loss_type"] == "reinforce" or algorithm.rejection
    if algorithm.bypass_mode and replaces_loss and options.written("trainer.use_v1") is None:
        yield (
            "bypass mode applies `loss_type`, `rollout_is` and `rollout_rs`, as verl documents. "
            "verl 0.9 does so only with trainer.use_v1=False."
        )
    if algorithm.bypass_mode and algorithm.correction_normalize:
        yield "importance weights are normalized over each update, and not each micro-batch."
    if options.megatron and {"gate_proj", "up_proj", "down_proj"} & {*config.model.lora.targets}:
        yield (
            "in an MoE model, each expert has its own LoRA adapter. In Megatron, the experts on "
            "one rank share an adapter."
        )
    if config.moe.z_coef:
        yield (
            "the router z-loss is a mean over the update's input tokens. verl averages its "
            "micro-batches' means, which also count each response's last token and any padding. "
            "With use_remove_padding=False, that padding can be a large part of a micro-batch."
        )
    if options[f"{TRANSFORMER}.moe_aux_loss_coeff"]:
        yield (
            "`moe_aux_loss_coeff` adds no loss. verl 0.9 accepts it, but runs Megatron with load "
            "balancing off. For Burnish's own load-balancing loss, set `moe.aux_coef`."
        )
    if options["reward_model.enable"]:
        yield "the reward model runs in the training process, on the CPU unless it has a `device`."
