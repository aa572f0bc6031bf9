"""From verl's options to the settings that say where the work is done."""

import logging
import math
from importlib.util import find_spec

from burnish.config.load import Settings
from burnish.errors import UserError
from burnish.tools.verl.keys import ACTOR, ROLLOUT
from burnish.tools.verl.options import VerlOptions

log = logging.getLogger(__name__)

_MEMORY_FLAGS = {"vllm": "gpu-memory-utilization", "sglang": "mem-fraction-static"}


def translate_placement(options: VerlOptions) -> Settings:
    """Translate the node, parallelism and inference engine options to settings, by dotted key."""
    nodes, gpus_per_node = options.count("trainer.nnodes"), options.count("trainer.n_gpus_per_node")
    return {
        **{
            f"parallel.{key}": value
            for key, value in _translate_parallelism(options, nodes * gpus_per_node).items()
        },
        **({"placement.ray": "auto"} if nodes > 1 else {}),
        **_translate_engine(options, gpus_per_node),
    }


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
    data, fsdp_size = (
        devices // (tensor * stages * context),
        options[f"{ACTOR}.fsdp_config.fsdp_size"],
    )
    shards = math.gcd(data, max(1, fsdp_size // context)) if fsdp_size > 0 else data
    if shards % expert:
        # Megatron takes these ranks from the tensor and context axes too.
        expert = math.gcd(expert, shards)
        log.warning("parallel.expert is %d, since it must divide the data-parallel size.", expert)
    virtual = (
        options.count(f"{megatron}.virtual_pipeline_model_parallel_size", 1) if stages > 1 else 1
    )
    offload = "optimizer" if options[f"{ACTOR}.fsdp_config.optimizer_offload"] else "none"
    return {
        "data": data,
        "shards": shards if shards < data else None,
        "tensor": tensor,
        "sequence": tensor > 1 and options[f"{megatron}.sequence_parallel"],
        "pipeline": stages,
        "virtual_stages": virtual,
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
    return {
        "rollout.engine": name,
        "engine.gpus": _fit_to_devices(
            options, f"{ROLLOUT}.tensor_model_parallel_size", gpus_per_node
        ),
        "engine.options": {_MEMORY_FLAGS[name]: options[f"{ROLLOUT}.gpu_memory_utilization"]},
    }


def _fit_to_devices(options: VerlOptions, key: str, devices: int) -> int:
    """Lower a parallel size until it divides the device count. Results do not depend on it."""
    size = math.gcd(options.count(key), devices)
    if size != options[key] and key in options.given:
        log.warning("`%s` is lowered to %d, to divide %d device(s).", key, size, devices)
    return size
