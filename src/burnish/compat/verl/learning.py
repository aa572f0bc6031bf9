"""From verl's options to the settings that say what is learnt."""

import logging
import math
from typing import Any

from burnish.compat.verl.keys import ACTOR, MODEL, ROLLOUT
from burnish.compat.verl.options import Options
from burnish.config.load import Settings
from burnish.errors import UserError

log = logging.getLogger(__name__)

_ESTIMATORS: dict[str, Settings] = {
    "gae": {"name": "ppo"},
    "grpo": {"name": "grpo"},
    "rloo": {"name": "rloo"},
    "remax": {"name": "remax"},
    "reinforce_plus_plus": {"name": "reinforce_pp"},
    "reinforce_plus_plus_baseline": {"name": "grpo", "scale": False, "whiten": True},
}
_LOSSES = {"vanilla": "clipped", "gspo": "gspo", "cispo": "cispo"}
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "constant",
}
_KL = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_CUTS = {"left": "start", "right": "end", "middle": "middle", "error": None}
_ENDLESS_BATCHES = 10
"""What stands for verl's lack of a limit on dynamic sampling."""


def model(options: Options) -> Settings:
    rank, targets = options[f"{MODEL}.lora_rank"], options[f"{MODEL}.target_modules"]
    if not options[f"{MODEL}.path"]:
        raise UserError(f"There is no model. Give `{MODEL}.path`.")
    if options[f"{ACTOR}.megatron.dist_checkpointing_path"]:
        log.warning("The weights come from `%s.path`, not from `dist_checkpointing_path`.", MODEL)
    lora = {
        "rank": rank,
        "alpha": options[f"{MODEL}.lora_alpha"],
        "targets": [] if targets in (None, "all-linear") else targets,
    }
    return {
        "name": str(options[f"{MODEL}.path"]),
        "trust_remote_code": options[f"{MODEL}.trust_remote_code"],
        **({"lora": lora} if rank else {}),
    }


def data(options: Options) -> Settings:
    if not options["data.train_files"]:
        raise UserError("There is no data. Give `data.train_files`.")
    cut, overlong = options.choice("data.truncation", _CUTS), {"overlong": "error"}
    if options["data.filter_overlong_prompts"]:
        overlong = {"overlong": "drop"}
    elif cut:
        overlong = {"overlong": "cut", "cut_from": cut}
    return {
        "train": options["data.train_files"],
        **(
            {"val": options["data.val_files"]} if options["data.val_files"] else {"val_fraction": 0}
        ),
        "prompt_key": options["data.prompt_key"],
        "max_prompt_tokens": options.count("data.max_prompt_length"),
        "template_kwargs": options["data.apply_chat_template_kwargs"],
        "shuffle": options["data.shuffle"],
        **overlong,
    }


def reward(options: Options) -> Any:
    options.choice(
        "reward_model.reward_manager", dict.fromkeys([None, "naive", "dapo", "batch", "prime"])
    )
    path, name = (options[f"custom_reward_function.{key}"] for key in ("path", "name"))
    column = options["data.reward_fn_key"]
    if path and column != "data_source":
        raise UserError("`data.reward_fn_key` cannot go with a custom reward. Rename the column.")
    if path:
        extra = options["custom_reward_function.reward_kwargs"]
        if taken := extra.keys() & {"name", "weight"}:
            raise UserError(f"`reward_kwargs` cannot hold `{min(taken)}`. Rename that argument.")
        return {
            "name": f"{str(path).removeprefix('file://').removeprefix('pkg://')}:{name}",
            **extra,
        }
    return "verl" if column == "data_source" else {"name": "verl", "column": column}


def algorithm(options: Options) -> Settings:
    found = dict(options.choice("algorithm.adv_estimator", _ESTIMATORS))
    if options["algorithm.adv_estimator"] == "grpo":
        found["scale"] = options["algorithm.norm_adv_by_std_in_grpo"]
        found["name"] = "dapo" if options["algorithm.filter_groups.enable"] else "grpo"
    if found["name"] in ("ppo", "reinforce_pp"):
        found["gamma"] = options["algorithm.gamma"]
    if found["name"] == "ppo":
        found["lam"] = options["algorithm.lam"]
    loss = options.choice(f"{ACTOR}.policy_loss.loss_mode", _LOSSES)
    level = "algorithm.rollout_correction.rollout_is"
    if correction := options.choice(level, {None: None, "token": "token", "sequence": "sequence"}):
        found |= {"correction": correction, "correction_cap": options[f"{level}_threshold"]}
    if f"{ACTOR}.clip_ratio" in options.given:
        log.warning("As in verl, `clip_ratio_low` and `clip_ratio_high` override `clip_ratio`.")
    aggregation = options.choice(f"{ACTOR}.loss_agg_mode", _AGGREGATIONS)
    if loss == "gspo" and f"{ACTOR}.loss_agg_mode" not in options.given:
        aggregation = "sequence_mean"
    elif loss == "gspo" and aggregation != "sequence_mean":
        log.warning("GSPO gets the `loss_agg_mode` that you gave. Many versions of verl ignore it.")
    return {
        **found,
        "loss": loss,
        "aggregation": aggregation,
        "clip_low": options[f"{ACTOR}.clip_ratio_low"],
        "clip_high": options[f"{ACTOR}.clip_ratio_high"],
        "dual_clip": options[f"{ACTOR}.clip_ratio_c"] if loss == "clipped" else None,
        "entropy_coef": options[f"{ACTOR}.entropy_coeff"],
        **_kl(options),
        **_overlong(options),
        **_dynamic_sampling(options),
    }


def critic(options: Options) -> Settings:
    needed = options["algorithm.adv_estimator"] == "gae"
    if options["critic.enable"] not in (None, needed):
        raise UserError("`critic.enable`: there is a critic with adv_estimator=gae, and only then.")
    if not needed:
        if options["trainer.critic_warmup"]:
            raise UserError("`trainer.critic_warmup` needs algorithm.adv_estimator=gae.")
        return {}
    if options["critic.model.path"] not in (None, options[f"{MODEL}.path"]):
        raise UserError("`critic.model.path` must be the actor's: the critic starts as its copy.")
    return {
        "lr": options["critic.optim.lr"],
        "value_clip": options["critic.cliprange_value"],
        # verl counts from 1, and trains the actor from the step with this number on.
        "warmup_steps": max(0, options["trainer.critic_warmup"] - 1),
    }


def rollout(options: Options) -> Settings:
    return {
        "prompts_per_step": options.count("data.train_batch_size"),
        "samples_per_prompt": options.count(f"{ROLLOUT}.n"),
        "max_new_tokens": options.count("data.max_response_length"),
        "temperature": options[f"{ROLLOUT}.temperature"],
        "top_p": options[f"{ROLLOUT}.top_p"],
        "top_k": max(0, options[f"{ROLLOUT}.top_k"]) or None,
    }


def evaluation(options: Options) -> Settings:
    own = f"{ROLLOUT}.val_kwargs"
    if not options[f"{own}.temperature"] or not options[f"{own}.do_sample"]:
        return {"temperature": 0.0}
    return {
        "temperature": options[f"{own}.temperature"],
        "top_p": options[f"{own}.top_p"],
        "top_k": max(0, options[f"{own}.top_k"]),
        "samples_per_prompt": options.count(f"{own}.n"),
    }


def train(options: Options) -> Settings:
    optim, key = f"{ACTOR}.optim", f"{ACTOR}.ppo_mini_batch_size"
    batch, mini = options.count("data.train_batch_size"), options.count(key)
    mini = mini if key in options.given else min(mini, batch)
    if batch % mini:
        raise UserError(f"`{key}` is {mini}, and must divide `data.train_batch_size`, {batch}.")
    if options["trainer.total_training_steps"] is None:  # an epoch counts generated batches
        length = {"passes": options.count("trainer.total_epochs") / _rounds_a_batch(options)}
    else:
        length = {"steps": options.count("trainer.total_training_steps")}
        if "trainer.total_epochs" in options.given:
            log.info("The run has all its `total_training_steps`, whatever `total_epochs` is.")
    lr, floor = options[f"{optim}.lr"], options[f"{optim}.min_lr"]
    floor = floor / lr if floor and lr else options[f"{optim}.min_lr_ratio"]
    warmup, share = options[f"{optim}.lr_warmup_steps"], options[f"{optim}.lr_warmup_steps_ratio"]
    if warmup <= 0 < share and "steps" not in length:
        raise UserError(f"`{optim}.lr_warmup_steps_ratio` needs `trainer.total_training_steps`.")
    schedules = {name: name for name in ("constant", "cosine", "linear")}
    schedule = options.choice(f"{optim}.lr_scheduler_type", schedules)
    return {
        **length,
        "lr": lr,
        "warmup_steps": warmup if warmup > 0 else int(share * length.get("steps", 0)),
        "schedule": schedule,
        **({} if schedule == "constant" else {"min_lr_ratio": floor}),
        "betas": options[f"{optim}.betas"],
        "weight_decay": options[f"{optim}.weight_decay"],
        "max_grad_norm": options[f"{ACTOR}.grad_clip"],
        "minibatches": batch // mini,
        "epochs": options.count(f"{ACTOR}.ppo_epochs"),
    }


def _kl(options: Options) -> Settings:
    control = "algorithm.kl_ctrl"
    in_loss = options[f"{ACTOR}.use_kl_loss"] and options[f"{ACTOR}.kl_loss_coef"]
    in_reward = options["algorithm.use_kl_in_reward"] and options[f"{control}.kl_coef"]
    if in_loss and in_reward:
        raise UserError("Turn off `use_kl_loss` or `use_kl_in_reward`: Burnish has one KL term.")
    if in_loss:
        estimator = options.choice(f"{ACTOR}.kl_loss_type", _KL)
        return {"kl_coef": in_loss, "kl_in": "loss", "kl_estimator": estimator}
    if not in_reward:
        return {}
    adaptive = {
        "kl_target": options[f"{control}.target_kl"],
        "kl_horizon": options[f"{control}.horizon"],
    }
    return {
        "kl_coef": in_reward,
        "kl_in": "reward",
        "kl_estimator": options.choice("algorithm.kl_penalty", _KL),
        **options.choice(f"{control}.type", {"fixed": {}, "adaptive": adaptive}),
    }


def _overlong(options: Options) -> Settings:
    own, managed = "reward_model.overlong_buffer", options["reward_model.reward_manager"]
    if managed not in (None, "dapo") or not (
        options[f"{own}.enable"] and options[f"{own}.penalty_factor"]
    ):
        return {"overlong_buffer": None}
    return {
        "overlong_buffer": options.count(f"{own}.len"),
        "overlong_penalty": options[f"{own}.penalty_factor"],
    }


def _dynamic_sampling(options: Options) -> Settings:
    own = "algorithm.filter_groups"
    if not options[f"{own}.enable"]:
        if options["data.gen_batch_size"] not in (None, options["data.train_batch_size"]):
            log.warning("Without `%s`, `data.gen_batch_size` is not used.", own)
        return {}
    # Burnish compares rewards before any penalty, and these two come after the overlong one.
    later = [] if _overlong(options)["overlong_buffer"] else ["seq_reward", "seq_final_reward"]
    options.choice(f"{own}.metric", dict.fromkeys([None, "acc", "score", "reward", *later]))
    batches = max(0, options[f"{own}.max_num_gen_batches"]) or _ENDLESS_BATCHES
    return {"dynamic_sampling": True, "max_rounds": math.ceil(batches * _rounds_a_batch(options))}


def _rounds_a_batch(options: Options) -> float:
    """How many of a step's batches verl generates at once."""
    batch = options.count("data.train_batch_size")
    filtering = options["algorithm.filter_groups.enable"]
    return options.count("data.gen_batch_size", batch) / batch if filtering else 1
