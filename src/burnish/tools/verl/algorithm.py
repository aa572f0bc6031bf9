"""Translates verl's estimators, losses, corrections and distillation to the `algorithm` section."""

import logging
import math
from typing import Any

from burnish.config.algorithm import LOSS_KEYS
from burnish.config.load import Settings
from burnish.errors import UserError
from burnish.tools.verl.keys import ACTOR, CORRECTION, DISTILLATION_LOSS, OVERLONG, ROLLOUT, TEACHER
from burnish.tools.verl.options import VerlOptions

log = logging.getLogger(__name__)

_ESTIMATORS: dict[str, Settings] = {
    "gae": {"name": "ppo"},
    "grpo": {"name": "grpo"},
    "gdpo": {"name": "gdpo", "whiten_over": "tokens"},
    "gpg": {"name": "gpg", "rescale_by": "nonzero_rewards"},
    "rloo": {"name": "rloo"},
    "remax": {"name": "remax"},
    "reinforce_plus_plus": {"name": "reinforce_pp"},
    "reinforce_plus_plus_baseline": {"name": "grpo", "scale": False, "whiten": True},
}
_LOSSES = {
    "vanilla": "clipped",
    "geo_mean": "gmpo",
    "gpg": "reinforce",
    **{name: name for name in ("gspo", "cispo", "sapo", "dppo_tv", "dppo_kl")},
}
_SEQUENCE_MEAN_LOSSES = ("gspo", "sapo", "gmpo")
"""The losses that verl averages by sequence, whatever `loss_agg_mode` is."""
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "constant",
}
_KL_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_K3_CLAMP = 10.0
_DEFAULT_MAX_GEN_BATCHES = 10
"""The most batches that dynamic sampling draws in a step, if verl's options set no limit."""


def translate_algorithm(options: VerlOptions) -> Settings:
    """Build the `algorithm` section."""
    aggregation = options.choice(f"{ACTOR}.loss_agg_mode", _AGGREGATIONS)
    settings = {
        "aggregation": aggregation,
        **_translate_correction(options),
        **_translate_dynamic_sampling(options),
    }
    if options["distillation.enabled"]:
        return settings | _translate_distillation(options)
    settings |= _translate_estimator(options) | _translate_loss(options) | _translate_kl(options)
    settings |= _translate_overlong_penalty(options)
    settings["entropy_coef"] = options[f"{ACTOR}.entropy_coeff"]
    if settings["loss"] in _SEQUENCE_MEAN_LOSSES and aggregation != "sequence_mean":
        settings["aggregation"] = "sequence_mean"
        if settings["entropy_coef"] or settings.get("kl_in") == "loss":
            settings["regularizer_aggregation"] = aggregation
    return settings


def _translate_estimator(options: VerlOptions) -> Settings:
    settings = dict(options.choice("algorithm.adv_estimator", _ESTIMATORS))
    name = options["algorithm.adv_estimator"]
    if name in ("grpo", "gdpo"):
        settings["scale"] = options["algorithm.norm_adv_by_std_in_grpo"]
    if name == "grpo" and options["algorithm.filter_groups.enable"]:
        settings["name"] = "dapo"
    if name == "gdpo":
        keys = options["algorithm.gdpo_reward_keys"]
        weights = options["algorithm.gdpo_reward_weights"] or [1.0] * len(keys)
        if not keys or len({*map(str, keys)}) != len(keys) or len(keys) != len(weights):
            raise UserError(
                "GDPO needs distinct `algorithm.gdpo_reward_keys`, and either one of "
                "`algorithm.gdpo_reward_weights` for each, or none."
            )
        settings["reward_weights"] = dict(zip(map(str, keys), weights, strict=True))
    if name in ("gae", "reinforce_plus_plus"):
        settings["gamma"] = options["algorithm.gamma"]
    if name == "gae":
        settings["lam"] = options["algorithm.lam"]
    alone = options.count(f"{ROLLOUT}.n") == 1
    if name == "rloo" and alone and not options["algorithm.use_kl_in_reward"]:
        log.warning("As in verl, RLOO has no baseline with `%s.n=1`.", ROLLOUT)
        return {"name": "reinforce_pp", "whiten": False}
    return settings


def _translate_loss(options: VerlOptions) -> Settings:
    loss = options.choice(f"{ACTOR}.policy_loss.loss_mode", _LOSSES)
    if _is_bypass_reinforce(options):
        loss = "reinforce"
    settings: Settings = {"loss": loss, "dual_clip": None}
    if loss == "sapo":
        settings |= {key: options[f"{ACTOR}.{key}"] for key in LOSS_KEYS[loss]}
    if "clip_low" in LOSS_KEYS[loss]:
        settings |= {f"clip_{side}": _clip_ratio(options, side) for side in ("low", "high")}
    if loss in ("clipped", "gspo", "cispo"):
        # The lower bound is 1 - clip_low. A ratio is never negative, so values over 1 act like 1.
        settings["clip_low"] = min(1.0, settings["clip_low"])
    if loss in ("clipped", "dppo_tv", "dppo_kl"):
        settings["dual_clip"] = options[f"{ACTOR}.clip_ratio_c"]
    return settings


def _translate_distillation(options: VerlOptions) -> Settings:
    """Translate on-policy distillation. As in verl, the actor's loss terms then do not apply."""
    required = {
        "loss_mode": ("k1", "kl"),
        "use_policy_gradient": (True,),
        "use_task_rewards": (False,),
        "policy_loss_mode": ("vanilla",),
    }
    for name, allowed in required.items():
        if (value := options[f"{DISTILLATION_LOSS}.{name}"]) not in allowed:
            raise UserError(
                f"`{DISTILLATION_LOSS}.{name}` is {value}, and must be {allowed[0]}. Burnish "
                "distills only by a policy gradient on the teacher's log-prob of the sampled token."
            )
    if not options[f"{TEACHER}.model_path"]:
        raise UserError(f"There is no teacher. Give `{TEACHER}.model_path`.")
    return {
        "name": "distill",
        "teacher": str(options[f"{TEACHER}.model_path"]),
        "teacher_clamp": options[f"{DISTILLATION_LOSS}.loss_max_clamp"],
    }


def _is_bypass_reinforce(options: VerlOptions) -> bool:
    loss_type = options.one_of(f"{CORRECTION}.loss_type", "ppo_clip", "reinforce")
    return bool(options[f"{CORRECTION}.bypass_mode"] and loss_type == "reinforce")


def _translate_correction(options: VerlOptions) -> Settings:
    """Translate bypass mode, rejection sampling and importance weights."""
    bypass = options[f"{CORRECTION}.bypass_mode"]
    settings = {"bypass_mode": bypass, "rejection": _translate_rejection(options)}
    level = options.one_of(f"{CORRECTION}.rollout_is", None, "token", "sequence")
    if level and bypass and not _is_bypass_reinforce(options):
        log.warning("As in verl, bypass mode applies `rollout_is` only with loss_type=reinforce.")
    elif level:
        key = f"{CORRECTION}.rollout_is_threshold"
        *lower, cap = _parse_limits(key, options[key])
        if lower and not math.isclose(lower[0] * cap, 1):
            raise UserError(f"`{key}` can only have a lower limit of 1 over its upper limit.")
        settings |= {
            "correction": level,
            "correction_mode": "mask" if lower else "truncate",
            "correction_cap": cap,
            "correction_normalize": options[f"{CORRECTION}.rollout_is_batch_normalize"],
        }
    return settings


def _translate_rejection(options: VerlOptions) -> dict[str, Any]:
    if not options[f"{CORRECTION}.rollout_rs"]:
        return {}
    names = dict.fromkeys(x.strip() for x in str(options[f"{CORRECTION}.rollout_rs"]).split(","))
    key = f"{CORRECTION}.rollout_rs_threshold"
    limits = [_parse_limits(key, text) for text in str(options[key]).split(",")]
    limits *= len(names) if len(limits) == 1 else 1
    if len(limits) != len(names):
        raise UserError(f"`{key}` should have one limit, or one for each of `rollout_rs`.")
    # verl's pair of limits is on sampler / learner, and Burnish's is on learner / sampler.
    return {
        name: limit[0] if len(limit) == 1 else [1 / limit[1], 1 / limit[0]]
        for name, limit in zip(names, limits, strict=True)
    }


def _parse_limits(key: str, text: str) -> list[float]:
    """Parse a threshold of the rollout correction, which is `UPPER` or `LOWER_UPPER`."""
    try:
        limits = [float(part) for part in text.split("_")]
    except ValueError:
        limits = []
    if len(limits) not in (1, 2) or not all(limit > 0 for limit in limits):
        raise UserError(f"`{key}` should be a number above 0, or two as in 0.5_2.0, not {text}.")
    return limits


def _clip_ratio(options: VerlOptions, side: str) -> float:
    """Return PPO's "low" or "high" clip range. As in verl, `clip_ratio` applies if it is null."""
    key, shared = f"{ACTOR}.clip_ratio_{side}", options[f"{ACTOR}.clip_ratio"]
    if options.is_null(key):
        return shared
    if key not in options.given and shared != options[key]:
        log.warning("As in verl, `clip_ratio` has no effect unless `clip_ratio_%s` is null.", side)
    return options[key]


def _translate_kl(options: VerlOptions) -> Settings:
    control = "algorithm.kl_ctrl"
    in_loss = options[f"{ACTOR}.use_kl_loss"] and options[f"{ACTOR}.kl_loss_coef"]
    in_reward = options["algorithm.use_kl_in_reward"] and options[f"{control}.kl_coef"]
    if in_loss and in_reward:
        raise UserError("Turn off `use_kl_loss` or `use_kl_in_reward`: Burnish has one KL term.")
    if not (in_loss or in_reward):
        return {}
    estimator_key = f"{ACTOR}.kl_loss_type" if in_loss else "algorithm.kl_penalty"
    estimator = options.choice(estimator_key, _KL_ESTIMATORS)
    settings = {"kl_estimator": estimator, "kl_clamp": _K3_CLAMP if estimator == "k3" else None}
    if in_reward and options.one_of(f"{control}.type", "fixed", "adaptive") == "adaptive":
        settings["kl_target"] = options[f"{control}.target_kl"]
        settings["kl_horizon"] = options[f"{control}.horizon"]
    return {"kl_coef": in_loss or in_reward, "kl_in": "loss" if in_loss else "reward", **settings}


def _translate_overlong_penalty(options: VerlOptions) -> Settings:
    is_dapo = options["reward_model.reward_manager"] == "dapo"
    penalty = is_dapo and options[f"{OVERLONG}.enable"] and options[f"{OVERLONG}.penalty_factor"]
    if not penalty:
        return {"overlong_buffer": None}
    return {"overlong_buffer": options.count(f"{OVERLONG}.len"), "overlong_penalty": penalty}


def _translate_dynamic_sampling(options: VerlOptions) -> Settings:
    prefix = "algorithm.filter_groups"
    if not options[f"{prefix}.enable"]:
        if options["data.gen_batch_size"] not in (None, options["data.train_batch_size"]):
            log.warning("Without `%s`, `data.gen_batch_size` is not used.", prefix)
        return {}
    # Burnish filters on rewards before any penalty, but verl's `seq_` metrics include the penalty.
    penalized = _translate_overlong_penalty(options)["overlong_buffer"]
    sequence_metrics = [] if penalized else ["seq_reward", "seq_final_reward"]
    metric = options.one_of(f"{prefix}.metric", None, "acc", "score", "reward", *sequence_metrics)
    batches = max(0, options[f"{prefix}.max_num_gen_batches"]) or _DEFAULT_MAX_GEN_BATCHES
    # With verl's built-in rewards, `acc` varies within a group exactly when the reward does.
    by_accuracy = metric == "acc" and options["custom_reward_function.path"]
    return {
        "dynamic_sampling": True,
        "dynamic_metric": "acc" if by_accuracy else "reward",
        "max_rounds": math.ceil(batches * rounds_per_gen_batch(options)),
    }


def rounds_per_gen_batch(options: VerlOptions) -> float:
    """Return the size of verl's generation batch, in units of `data.train_batch_size`."""
    batch = options.count("data.train_batch_size")
    filtering = options["algorithm.filter_groups.enable"]
    return options.count("data.gen_batch_size", batch) / batch if filtering else 1
