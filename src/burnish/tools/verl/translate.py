"""Translates a verl command line to a Burnish config, including its devices and parallelism.

A run whose objective would not be verl's is refused, and smaller differences are logged.
"""

import logging
import math
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from burnish.config.load import Settings, load_config
from burnish.config.schema import Config, MonitorConfig
from burnish.errors import UserError
from burnish.tools.verl.differences import find_conflicts, find_remaining_differences
from burnish.tools.verl.keys import ACTOR, ENGINE_TUNING_FLAGS, OVERLONG, ROLLOUT
from burnish.tools.verl.learning import translate_learning
from burnish.tools.verl.model import has_images, replays_routing, translate_model
from burnish.tools.verl.options import VerlOptions

log = logging.getLogger(__name__)

_LOGGERS = get_args(get_args(MonitorConfig.model_fields["loggers"].annotation)[0])
_KEEP_ALL_CHECKPOINTS = 1_000_000
"""The default for `train.keep_last`, because verl deletes no checkpoints unless it is asked to."""
_MEMORY_FLAGS = {"vllm": "gpu-memory-utilization", "sglang": "mem-fraction-static"}


def translate(arguments: Iterable[str]) -> Config:
    """Build the config that trains as verl would with these Hydra arguments.

    Raises `UserError` for an option that is unknown, or that Burnish cannot reproduce.
    """
    options = VerlOptions(arguments)
    images = has_images(options)
    settings = translate_model(options, images) | translate_learning(options)
    settings |= _translate_placement(options, images) | _translate_trainer(options)
    if ignored := ", ".join(options.not_needed):
        log.info("Not needed, since they do not change verl's result: %s.", ignored)
    try:
        config = load_config(None, settings)
    except UserError as error:
        hint = "docs/getting-started/migrating.md maps its keys to verl's."
        raise UserError(f"The translated config is invalid. {hint} {error}") from None
    if lines := "".join(f"\n  {problem}" for problem in find_conflicts(options, config)):
        raise UserError(f"Burnish would not train as verl does with these options.{lines}")
    for difference in find_remaining_differences(options, config):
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
    requested = options["trainer.logger"] or []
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


def _translate_placement(options: VerlOptions, images: bool) -> Settings:
    """Translate the node, parallelism and inference engine options."""
    nodes, gpus_per_node = options.count("trainer.nnodes"), options.count("trainer.n_gpus_per_node")
    devices = nodes * gpus_per_node
    parallel = _translate_parallelism(options, devices)
    if images and (parallel["data"] < devices or parallel["expert"] > 1):
        log.warning("Images need plain FSDP, so all %d devices are data-parallel.", devices)
        parallel = {"data": devices, "offload": parallel["offload"]}
    placement = {"placement.ray": "auto"} if nodes > 1 else {}
    return {"parallel": parallel} | placement | _translate_engine(options, gpus_per_node)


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
        # Megatron's expert parallelism can also use tensor- and context-parallel ranks.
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
    if name not in list(ENGINE_TUNING_FLAGS):
        log.warning("The engine %s is not supported, so the built-in sampler is used.", name)
        return {}
    key = f"{ROLLOUT}.engine_kwargs.{name}"
    flags = {str(k).replace("-", "_"): v for k, v in options[key].items() if v is not None}
    if unknown := flags.keys() - ENGINE_TUNING_FLAGS[name]:
        raise UserError(
            f"`{key}.{min(unknown)}` may change the result. Remove it. To pass it to the engine "
            "anyway, add it to `engine.options` in the config that --print gives."
        )
    if replays_routing(options) or not find_spec(name):
        reason = "cannot record MoE routing" if replays_routing(options) else "is not installed"
        log.warning("The engine %s %s, so the built-in sampler is used.", name, reason)
        return {}
    gpus = _fit_to_devices(options, f"{ROLLOUT}.tensor_model_parallel_size", gpus_per_node)
    flags[_MEMORY_FLAGS[name]] = options[f"{ROLLOUT}.gpu_memory_utilization"]
    return {"rollout.engine": name, "engine.gpus": gpus, "engine.options": flags}


def _fit_to_devices(options: VerlOptions, key: str, devices: int) -> int:
    """Lower a parallel size until it divides the device count. Results do not depend on it."""
    size = math.gcd(options.count(key), devices)
    if size != options[key] and key in options.given:
        log.warning("`%s` is lowered to %d, to divide %d device(s).", key, size, devices)
    return size
