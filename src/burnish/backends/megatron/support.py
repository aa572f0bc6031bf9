"""What this backend lacks, refused or announced before anything is loaded."""

import importlib.util
import logging
import sys
from collections.abc import Iterator

import torch
from transformers import PreTrainedModel

from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.model import hf_internals, moe_experts
from burnish.model.positions import rope_switch_length

log = logging.getLogger(__name__)

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3-MoE"}
_OURS = "train.backend=megatron"


def admit(config: Config, policy: PreTrainedModel, teacher: PreTrainedModel | None) -> None:
    if lack := next(_lacks(config), None):
        raise UserError(f"{_OURS} has no {lack}. Leave that out, or use train.backend=torch.")
    for key, module in {"model.name": policy, "algorithm.teacher": teacher}.items():
        if module and (misfit := next(_misfits(module), None)):
            raise UserError(f"`{key}`: {_OURS} cannot run {misfit}. Use train.backend=torch.")
    if not (importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.core")):
        python = "" if sys.version_info >= (3, 12) else "Python 3.12 or newer, and "
        raise UserError(
            f"{_OURS} needs {python}the extra `megatron`. Run: pip install 'burnish[megatron]'"
        )
    log.info("Megatron's learner shares no prefixes: it runs a prompt once for each response.")
    if moe_experts.banks(policy):
        log.info("It reports no `moe/` metrics.")
        if config.parallel.tensor > 1 and not config.parallel.sequence:
            log.info("With experts it needs sequence parallelism, so that is on.")


def require_gpu(device: torch.device) -> None:
    """Megatron makes its tensors on the current CUDA device, wherever the model is."""
    try:
        theirs = torch.device(torch.cuda.current_device()).type
    except (AssertionError, RuntimeError):
        theirs = None
    if theirs != device.type:
        raise UserError(f"{_OURS} runs only on GPUs. On a CPU, use train.backend=torch.")


def _lacks(config: Config) -> Iterator[str]:
    if config.model.lora.rank:
        yield "LoRA (`model.lora.rank`)"
    if config.codec.on:
        yield "codecs (`codec.name`)"
    if config.moe.replay:
        yield "replay of routes (`moe.replay`)"
    if config.moe.aux_coef:
        yield "`moe.aux_coef`, but its own `moe_aux_loss_coeff` in `train.backend_options`"
    if config.parallel.shards:
        yield "HSDP (`parallel.shards`)"


def _misfits(module: PreTrainedModel) -> Iterator[str]:
    architecture = module.config
    if architecture.model_type not in FAMILIES:
        yield f"{type(module).__name__}, only {', '.join(FAMILIES.values())}"
    if architecture.hidden_act != "silu":
        yield f"a model with the activation {architecture.hidden_act}"
    if any(getattr(architecture, key, False) for key in ("attention_bias", "mlp_bias")):
        yield "a model with `attention_bias` or `mlp_bias`"
    attentions = (layer.self_attn for layer in hf_internals.layer_stack(module))
    if any(getattr(attention, "sliding_window", None) for attention in attentions):
        yield "a model with a sliding window"
    if rope_switch_length(module) is not None:
        yield "a model whose RoPE depends on the input's length"
