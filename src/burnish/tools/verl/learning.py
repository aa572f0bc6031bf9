"""Translates verl's options for the data, rewards, critic and optimizer, one section at a time."""

from typing import Any

from burnish.config.load import Settings
from burnish.errors import UserError
from burnish.tools.verl.algorithm import rounds_per_gen_batch, translate_algorithm
from burnish.tools.verl.keys import ACTOR, MODEL, ROLLOUT
from burnish.tools.verl.model import translate_lora
from burnish.tools.verl.options import VerlOptions

_VERL_OPTIMIZER_KEYS = {
    "warmup_steps": "lr_warmup_steps",
    "warmup_from_zero": "lr_warmup_steps",
    "schedule": "lr_scheduler_type",
    "weight_decay_on": "weight_decay",
    "max_grad_norm": "clip_grad",
}
"""Maps keys of `train` to verl's names for them, where the names differ."""
_REWARD_MANAGERS = ("naive", "dapo", "gdpo", "batch", "prime")
_TRUNCATION_SIDES = {"left": "start", "right": "end", "middle": "middle", "error": None}


def translate_learning(options: VerlOptions) -> Settings:
    """Build the config sections that decide what the model learns, other than `model` itself."""
    return {
        "data": _translate_data(options),
        "reward": _translate_reward(options),
        "algorithm": translate_algorithm(options),
        "critic": _translate_critic(options),
        "rollout.prompts_per_step": options.count("data.train_batch_size"),
        "rollout.samples_per_prompt": options.count(f"{ROLLOUT}.n"),
        "rollout.max_new_tokens": options.count("data.max_response_length"),
        "rollout.temperature": options[f"{ROLLOUT}.temperature"],
        "eval": _translate_evaluation(options),
        "train": _translate_train(options),
    }


def _translate_data(options: VerlOptions) -> Settings:
    if not options["data.train_files"]:
        raise UserError("There is no data. Give `data.train_files`.")
    side, overlong = options.choice("data.truncation", _TRUNCATION_SIDES), {"overlong": "error"}
    if options["data.filter_overlong_prompts"]:
        overlong = {"overlong": "drop"}
    elif side:
        overlong = {"overlong": "cut", "cut_from": side}
    val = options["data.val_files"]
    return {
        "train": options["data.train_files"],
        **({"val": val} if val else {"val_fraction": 0}),
        "prompt_key": options["data.prompt_key"],
        "max_prompt_tokens": options.count("data.max_prompt_length"),
        "template_kwargs": options["data.apply_chat_template_kwargs"],
        "shuffle": options["data.shuffle"],
        **({"image_key": key} if (key := options["data.image_key"]) != "images" else {}),
        **overlong,
    }


def _translate_reward(options: VerlOptions) -> Any:
    """Build `reward`: a reward model, a custom function, or verl's rule for each data source."""
    manager = options.one_of("reward_model.reward_manager", None, *_REWARD_MANAGERS)
    path, name = (options[f"custom_reward_function.{key}"] for key in ("path", "name"))
    if options["reward_model.enable"]:
        if path or manager == "dapo":
            raise UserError(
                "A reward model is translated only as a classifier that gives the whole reward. "
                "Remove the custom reward function and the `dapo` reward manager. For a generative "
                "reward model, see docs/guides/judge.md."
            )
        if not options["reward_model.model_path"]:
            raise UserError("There is no reward model. Give `reward.reward_model.model_path`.")
        return {"name": "reward_model", "model": str(options["reward_model.model_path"])}
    column = options["data.reward_fn_key"]
    if path and column != "data_source":
        raise UserError("`data.reward_fn_key` cannot go with a custom reward. Rename the column.")
    if path:
        extra = options["custom_reward_function.reward_kwargs"]
        if reserved := extra.keys() & {"name", "weight"}:
            raise UserError(f"`reward_kwargs` cannot hold `{min(reserved)}`. Rename that argument.")
        if manager == "gdpo":
            extra = {"extra_info": {"experiment_name": options["trainer.experiment_name"]}, **extra}
        module = str(path).removeprefix("file://").removeprefix("pkg://")
        return {"name": f"{module}:{name}", **extra}
    return "verl" if column == "data_source" else {"name": "verl", "column": column}


def _translate_critic(options: VerlOptions) -> Settings:
    """Build the `critic` section. Its LoRA and optimizer settings must match the actor's."""
    needed = options["algorithm.adv_estimator"] == "gae" and not options["distillation.enabled"]
    if options["critic.enable"] not in (None, needed):
        raise UserError("`critic.enable`: Burnish uses a critic if and only if adv_estimator=gae.")
    if not needed:
        if options["trainer.critic_warmup"]:
            raise UserError("`trainer.critic_warmup` needs algorithm.adv_estimator=gae.")
        return {}
    if options["critic.model.path"] not in (None, options[f"{MODEL}.path"]):
        raise UserError("`critic.model.path` must be the actor's: the critic starts as its copy.")
    if translate_lora(options, "critic.model") != translate_lora(options, MODEL):
        raise UserError(
            "Burnish's critic uses the actor's LoRA settings, and verl's has its own. Give "
            f"`critic.model` the same `lora_rank`, `lora_alpha` and `target_modules` as `{MODEL}`."
        )
    actor, critic = _translate_optimizer(options, ACTOR), _translate_optimizer(options, "critic")
    if differing := [key for key in actor if key != "lr" and actor[key] != critic.get(key)]:
        differing = list(dict.fromkeys(_VERL_OPTIMIZER_KEYS.get(key, key) for key in differing))
        raise UserError(
            f"Burnish's critic uses the actor's optimizer settings, and verl's has its own. They "
            f"differ in {', '.join(differing)}. Give `critic.optim` the same values as "
            f"`{ACTOR}.optim`; only `lr` may differ."
        )
    return {
        "lr": options["critic.optim.lr"],
        "value_clip": options["critic.cliprange_value"],
        # verl counts from 1, and trains the actor from the step with this number on.
        "warmup_steps": max(0, options["trainer.critic_warmup"] - 1),
    }


def _translate_evaluation(options: VerlOptions) -> Settings:
    prefix = f"{ROLLOUT}.val_kwargs"
    if not options[f"{prefix}.temperature"]:  # Since verl 0.7, `do_sample` has no effect.
        return {"temperature": 0.0}
    return {
        "temperature": options[f"{prefix}.temperature"],
        "top_p": options[f"{prefix}.top_p"],
        "top_k": max(0, options[f"{prefix}.top_k"]),
        "samples_per_prompt": options.count(f"{prefix}.n"),
    }


def _translate_train(options: VerlOptions) -> Settings:
    key = f"{ACTOR}.ppo_mini_batch_size"
    batch, mini = options.count("data.train_batch_size"), options.count(key)
    mini = mini if key in options.given else min(mini, batch)
    if batch % mini:
        raise UserError(f"`{key}` is {mini}, and must divide `data.train_batch_size`, {batch}.")
    # In the DAPO recipe, an epoch counts generated batches.
    passes = options.count("trainer.total_epochs") / rounds_per_gen_batch(options)
    length = {"passes": passes}
    if options["trainer.total_training_steps"] is not None:
        length = {"steps": options.count("trainer.total_training_steps"), "max_passes": passes}
    return {
        **length,
        **_translate_optimizer(options, ACTOR),
        "minibatches": batch // mini,
        "epochs": options.count(f"{ACTOR}.ppo_epochs"),
    }


def _translate_optimizer(options: VerlOptions, role: str) -> Settings:
    """Translate the `optim` section of the actor or the critic to keys of `train`."""
    optim = f"{role}.optim"
    lr, floor = options[f"{optim}.lr"], options[f"{optim}.min_lr"]
    floor = floor / lr if floor and lr else options[f"{optim}.min_lr_ratio"]
    warmup, ratio_key = options[f"{optim}.lr_warmup_steps"], f"{optim}.lr_warmup_steps_ratio"
    if (ratio := options[ratio_key]) > 0 and warmup <= 0:
        if options["trainer.total_training_steps"] is None:
            raise UserError(f"`{ratio_key}` needs `trainer.total_training_steps`.")
        warmup = int(ratio * options.count("trainer.total_training_steps"))
    schedule = options.one_of(f"{optim}.lr_scheduler_type", "constant", "cosine", "linear")
    decay = options[f"{optim}.weight_decay"]
    return {
        "lr": lr,
        "warmup_steps": max(0, warmup),
        **({"warmup_from_zero": True} if warmup > 0 else {}),
        "schedule": schedule,
        **({} if schedule == "constant" else {"min_lr_ratio": floor}),
        "betas": options[f"{optim}.betas"],
        "weight_decay": decay,
        **({"weight_decay_on": "all"} if decay and not options.megatron else {}),
        "max_grad_norm": options[f"{optim}.clip_grad"],
    }
