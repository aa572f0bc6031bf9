"""Translates a verl command line to a Burnish config, including its devices and parallelism.

A run whose objective would not be verl's is refused, and smaller differences are logged.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from burnish.config.load import Settings, load_config
from burnish.config.schema import Config, MonitorConfig
from burnish.errors import UserError
from burnish.tools.verl.learning import translate_learning
from burnish.tools.verl.options import ACTOR, MODEL, OVERLONG, ROLLOUT, VerlOptions

log = logging.getLogger(__name__)

_LOGGERS = get_args(get_args(MonitorConfig.model_fields["loggers"].annotation)[0])
_KEEP_ALL_CHECKPOINTS = 1_000_000
"""The default for `train.keep_last`, because verl deletes no checkpoints unless it is asked to."""
_MEMORY_FLAGS = {"vllm": "gpu-memory-utilization", "sglang": "mem-fraction-static"}
_LEGACY = (
    f"{ACTOR}.grad_clip",
    "critic.grad_clip",
    "data.reward_fn_key",
    "custom_reward_function.",
    "reward_model.",
)
"""Prefixes of options that earlier releases apply, and that verl 0.9 accepts but never reads."""


def translate(arguments: Iterable[str]) -> Config:
    """Build the config that trains as verl would with these Hydra arguments.

    Raises `UserError` for an option that is unknown, or that Burnish cannot reproduce.
    """
    options = VerlOptions(arguments)
    settings = translate_learning(options) | _translate_placement(options)
    settings |= _translate_trainer(options)
    if ignored := ", ".join(options.not_needed):
        log.info("Not needed, since they only tune verl's internals: %s.", ignored)
    try:
        config = load_config(None, settings)
    except UserError as error:
        hint = "docs/getting-started/migrating.md maps its keys to verl's."
        raise UserError(f"The translated config is invalid. {hint} {error}") from None
    checks = (_check_sampling, _check_objective, _check_training)
    if lines := "".join(f"\n  {problem}" for check in checks for problem in check(options, config)):
        raise UserError(f"Burnish would not train as verl does with these options.{lines}")
    for difference in _remaining_differences(options, config):
        log.warning("Difference from verl: %s", difference)
    if options[f"{OVERLONG}.enable"] and options["reward_model.reward_manager"] != "dapo":
        log.warning("As in verl, only the `dapo` reward manager applies the overlong penalty.")
    return config


def _translate_trainer(options: VerlOptions) -> Settings:
    """Translate the run folder, seed, loggers, and the checkpoint and evaluation intervals."""
    folder = options["trainer.default_local_dir"]
    resumes = options.one_of("trainer.resume_mode", "auto", "disable") == "auto"
    if not resumes and any(Path(folder).expanduser().glob("checkpoints/step-*")):
        raise UserError(
            f"trainer.resume_mode=disable would overwrite the run in {folder}. Move that away, or "
            "set another `trainer.default_local_dir`."
        )
    if any(Path(folder).expanduser().glob("global_step_*")):
        raise UserError(
            f"{folder} holds verl's own checkpoints, which cannot be resumed here. Merge one into "
            "a Hugging Face folder to start from, and set another `trainer.default_local_dir`."
        )
    requested = options["trainer.logger"]
    requested = requested if isinstance(requested, list) else [requested]
    if unsupported := [name for name in requested if name not in (*_LOGGERS, "console", "file")]:
        log.warning("Burnish cannot log to %s.", ", ".join(map(str, unsupported)))
    loggers = [name for name in requested if name in _LOGGERS]
    names = {"project": options["trainer.project_name"], "name": options["trainer.experiment_name"]}
    return {
        "run": {"dir": folder, "seed": options["data.seed"] or 0},
        "monitor": {"loggers": loggers, **names} if loggers else {},
        "train.save_every": max(0, options["trainer.save_freq"]),
        "train.eval_every": max(0, options["trainer.test_freq"]),
        "train.keep_last": options.count("trainer.max_actor_ckpt_to_keep", _KEEP_ALL_CHECKPOINTS),
    }


def _translate_placement(options: VerlOptions) -> Settings:
    """Translate the node, parallelism and inference engine options."""
    nodes, gpus_per_node = options.count("trainer.nnodes"), options.count("trainer.n_gpus_per_node")
    settings = {"parallel": _translate_parallelism(options, nodes * gpus_per_node)}
    placement = {"placement.ray": "auto"} if nodes > 1 else {}
    return settings | placement | _translate_engine(options, gpus_per_node)


def _translate_parallelism(options: VerlOptions, devices: int) -> Settings:
    """Translate verl's Megatron and FSDP sizes to keys of `parallel`."""
    megatron = f"{ACTOR}.megatron"
    tensor, stages, context, expert = (
        options.count(f"{megatron}.{axis}_parallel_size")
        for axis in ("tensor_model", "pipeline_model", "context", "expert_model")
    )
    if devices % (model_parallel_size := tensor * stages * context):
        raise UserError(
            f"The tensor, pipeline and context sizes of `{megatron}` need a multiple of "
            f"{model_parallel_size} devices, and `trainer.nnodes` x `trainer.n_gpus_per_node` "
            f"is {devices}."
        )
    if model_parallel_size == 1:
        # As in verl, the actor's own key wins over that of its `fsdp_config` if it is above 1.
        key = f"{ACTOR}.ulysses_sequence_parallel_size"
        if options.count(key) == 1:
            key = f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size"
        context = _fit_to_devices(options, key, devices)
    data = devices // (tensor * stages * context)
    fsdp_size = options[f"{ACTOR}.fsdp_config.fsdp_size"]
    shards = math.gcd(data, max(1, fsdp_size // context)) if fsdp_size > 0 else data
    if shards % expert:
        # Megatron takes these ranks from the tensor and context axes too.
        expert = math.gcd(expert, shards)
        log.warning("parallel.expert is %d, since it must divide the data-parallel size.", expert)
    virtual_key = f"{megatron}.virtual_pipeline_model_parallel_size"
    offload = "optimizer" if options[f"{ACTOR}.fsdp_config.optimizer_offload"] else "none"
    return {
        "data": data,
        "shards": shards if shards < data else None,
        "tensor": tensor,
        "sequence": tensor > 1 and options[f"{megatron}.sequence_parallel"],
        "pipeline": stages,
        "virtual_stages": options.count(virtual_key, 1) if stages > 1 else 1,
        "context": context,
        "expert": expert,
        "offload": "parameters" if options[f"{ACTOR}.fsdp_config.offload_policy"] else offload,
    }


def _translate_engine(options: VerlOptions, gpus_per_node: int) -> Settings:
    """Select vLLM or SGLang if verl would and it is installed, or else the built-in sampler."""
    name = options[f"{ROLLOUT}.name"]
    if name in (None, "hf"):
        return {}
    if name not in list(_MEMORY_FLAGS) or not find_spec(name):
        reason = "is not installed" if name in list(_MEMORY_FLAGS) else "is not supported"
        log.warning("The engine %s %s, so the built-in sampler is used.", name, reason)
        return {}
    gpus = _fit_to_devices(options, f"{ROLLOUT}.tensor_model_parallel_size", gpus_per_node)
    flags = {_MEMORY_FLAGS[name]: options[f"{ROLLOUT}.gpu_memory_utilization"]}
    return {"rollout.engine": name, "engine.gpus": gpus, "engine.options": flags}


def _fit_to_devices(options: VerlOptions, key: str, devices: int) -> int:
    """Lower a parallel size until it divides the device count. Results do not depend on it."""
    size = math.gcd(options.count(key), devices)
    if size != options[key] and key in options.given:
        log.warning("`%s` is lowered to %d, to divide %d device(s).", key, size, devices)
    return size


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
    limit = config.rollout.max_new_tokens
    if algorithm.aggregation == "constant" and options[f"{ACTOR}.loss_scale_factor"] != limit:
        yield (
            f"With {mode}, Burnish divides by `data.max_response_length`. verl divides by "
            "`loss_scale_factor`, or else by each micro-batch's longest response. Set "
            f"`{ACTOR}.loss_scale_factor={limit}`."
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
    lacks_logprobs = options.written(f"{ROLLOUT}.calculate_log_probs") is False
    if algorithm.correction != "none" and lacks_logprobs:
        yield (
            "verl cannot apply `algorithm.rollout_correction.rollout_is` with "
            f"`{ROLLOUT}.calculate_log_probs=False`. Remove one of them."
        )
    penalty = options[f"{OVERLONG}.enable"] and options[f"{OVERLONG}.penalty_factor"]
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
