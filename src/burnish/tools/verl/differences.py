"""Refuses a translated run whose objective would not be verl's, and reports smaller differences."""

import logging
from collections.abc import Iterator
from itertools import chain

from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.tools.verl.keys import ACTOR, MODEL, ROLLOUT
from burnish.tools.verl.options import VerlOptions

log = logging.getLogger(__name__)

_OVERLONG = "reward_model.overlong_buffer"
_LEGACY = (
    f"{ACTOR}.grad_clip",
    "critic.grad_clip",
    "data.reward_fn_key",
    "custom_reward_function.",
    "reward_model.",
)
"""Prefixes of options that earlier releases apply, and that verl 0.9 accepts but never reads."""


def check_differences(options: VerlOptions, config: Config) -> None:
    """Raise `UserError` with every reason to refuse the run, or else log how it differs."""
    checks = (_check_sampling, _check_objective, _check_training)
    if problems := list(chain.from_iterable(rule(options, config) for rule in checks)):
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise UserError(f"Burnish would not train as verl does with these options.{lines}")
    for difference in _remaining_differences(options, config):
        log.warning("Difference from verl: %s", difference)
    if options[f"{_OVERLONG}.enable"] and options["reward_model.reward_manager"] != "dapo":
        log.warning("As in verl, only the `dapo` reward manager applies the overlong penalty.")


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
    algorithm, mode = config.algorithm, options[f"{ACTOR}.loss_agg_mode"]
    kl_in_loss = algorithm.kl_coef and algorithm.kl_in == "loss"
    kl_in_reward = algorithm.kl_coef and algorithm.kl_in == "reward"
    regularized = kl_in_loss or algorithm.entropy_coef
    if algorithm.loss == "gspo" and regularized and mode != "seq-mean-token-mean":
        yield (
            f"verl averages GSPO's loss by sequence, but its KL and entropy terms by {mode}. "
            f"Burnish uses one aggregation. Set `{ACTOR}.loss_agg_mode=seq-mean-token-mean`."
        )
    longest = config.rollout.max_new_tokens
    if algorithm.aggregation == "constant" and options[f"{ACTOR}.loss_scale_factor"] != longest:
        yield (
            f"With {mode}, Burnish divides by `data.max_response_length`. verl divides by "
            "`loss_scale_factor`, or else by each micro-batch's longest response. Set "
            f"`{ACTOR}.loss_scale_factor={longest}`."
        )
    if kl_in_reward and algorithm.estimator == "group" and algorithm.scale:
        yield (
            "verl divides a KL in GRPO's reward by the group's standard deviation, and Burnish "
            f"does not. Use `{ACTOR}.use_kl_loss` in place of `algorithm.use_kl_in_reward`, or set "
            "`algorithm.norm_adv_by_std_in_grpo=False`."
        )
    responses = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
    if algorithm.kl_target and algorithm.kl_horizon < responses:
        yield f"`algorithm.kl_ctrl.horizon` must be at least a step's {responses} responses."
    if (
        algorithm.correction != "none"
        and options.written(f"{ROLLOUT}.calculate_log_probs") is False
    ):
        yield (
            "verl cannot apply `algorithm.rollout_correction.rollout_is` with "
            f"`{ROLLOUT}.calculate_log_probs=False`. Remove one of them."
        )
    penalty = options[f"{_OVERLONG}.enable"] and options[f"{_OVERLONG}.penalty_factor"]
    if penalty and options["reward_model.reward_manager"] is None:
        yield (
            "The overlong penalty needs `reward.reward_manager.name=dapo`. verl's `main_ppo` "
            "defaults to the `naive` manager, which ignores the penalty. Name the manager."
        )


def _check_training(options: VerlOptions, config: Config) -> Iterator[str]:
    train = config.train
    if options.megatron and config.model.lora.rank:
        yield f"verl's Megatron backend trains no adapter for `{MODEL}.lora_rank`. Use FSDP."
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


def _remaining_differences(options: VerlOptions, config: Config) -> Iterator[str]:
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
