"""Validates `train.backend_options`, and converts the values to the types that Megatron takes."""

import dataclasses
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from burnish.errors import UserError, did_you_mean

_CONFIG_CLASSES = (TransformerConfig, DistributedDataParallelConfig, OptimizerConfig)
_UNSUPPORTED = {
    "optimizer_cpu_offload use_precision_aware_optimizer use_layer_wise_distributed_optimizer "
    "use_megatron_fsdp use_custom_fsdp fp8_param fp8_param_gather fp4_param fp4_param_gather": (
        "weights and moments must stay plain tensors, to be sent and saved. To free memory, see "
        "`parallel.offload`"
    ),
    "overlap_param_gather overlap_param_gather_with_optimizer_step": (
        "the samplers need the new weights as soon as an update ends"
    ),
    "overlap_moe_expert_parallel_comm defer_embedding_wgrad_compute mtp_num_layers "
    "moe_router_enable_expert_bias": "Burnish runs its own head, on the checkpoint's weights alone",
    "min_lr decoupled_lr decoupled_min_lr": "use `train.lr` and `train.schedule` for this",
    "loss_scale": "only float16 needs it, and Burnish does not use float16",
    "rotary_interleaved window_size attn_logit_softcapping layernorm_zero_centered_gamma "
    "apply_residual_connection_post_layernorm no_rope_freq moe_router_topk_scaling_factor "
    "moe_expert_capacity_factor": "the learner would compute another model than the sampler does",
    "tp_comm_overlap hierarchical_context_parallel_sizes": (
        "Burnish does not set up the buffers or the process groups that it needs"
    ),
}
"""Maps space-separated names of unsupported options to the reason that the error gives."""
_FIXED_VALUES = {
    "moe_router_score_function": "softmax",
    "softmax_type": "vanilla",
    "attention_cp_layout": "zigzag",
}
"""Options for which only one value is supported."""
_NEEDS_TE = (
    "fp8 fp4 moe_grouped_gemm moe_permute_fusion cpu_offloading cp_comm_type attention_backend "
    "use_te_activation_func gradient_accumulation_fusion"
)
"""Options that need Transformer Engine. Megatron's local layers would ignore them, or fail."""


def check_options(options: Mapping[str, Any], use_te: bool) -> None:
    """Reject unknown or unsupported options. `use_te` is whether Transformer Engine is in use."""
    fields = {field.name: field for kind in _CONFIG_CLASSES for field in dataclasses.fields(kind)}
    for name, value in options.items():
        if name not in fields:
            hint = did_you_mean(name, fields)
            raise UserError(f"`train.backend_options`: Megatron has no option `{name}`. {hint}")
        convert_option(fields[name], value)
        for names, reason in _UNSUPPORTED.items():
            if name in names.split() and value:
                raise option_error(name, reason)
        if value != _FIXED_VALUES.get(name, value):
            raise option_error(name, f"the only supported value is {_FIXED_VALUES[name]}")
        if name in _NEEDS_TE.split() and value and not use_te:
            raise option_error(
                name, "it needs Transformer Engine's layers, and these are local ones"
            )
    if options.get("recompute_method") == "block" and not options.get("recompute_granularity"):
        raise option_error("recompute_method", "it needs a `recompute_granularity` of full")


def convert_option(field: dataclasses.Field[Any], value: Any) -> Any:
    """Convert a string from a config file to the enum member or dtype that `field` expects."""
    if not isinstance(value, str):
        return value
    if isinstance(field.default, Enum):
        members = type(field.default).__members__
        if value not in members:
            raise option_error(field.name, f"it can be {', '.join(members)}")
        return members[value]
    kind = str(field.type)
    if "torch.dtype" in kind:
        return getattr(torch, value.removeprefix("torch."), value)
    if re.search(r"\b(int|float|bool|Callable)\b", kind) and not re.search(
        r"\bstr\b|Literal", kind
    ):
        raise option_error(field.name, "it does not take a string")
    return value


def option_error(name: str, reason: str) -> UserError:
    """Build the error for an option whose value is not supported."""
    return UserError(f"`train.backend_options` cannot use this value of `{name}`: {reason}.")
