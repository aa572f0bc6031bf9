"""`train.backend_options`: which may be passed on, and in what form."""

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

_KINDS = (TransformerConfig, DistributedDataParallelConfig, OptimizerConfig)
_REFUSED = {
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
    "min_lr decoupled_lr decoupled_min_lr": "the rate is that of `train.lr` and `train.schedule`",
    "loss_scale": "only float16 needs it, and Burnish does not compute in that",
    "rotary_interleaved window_size attn_logit_softcapping layernorm_zero_centered_gamma "
    "apply_residual_connection_post_layernorm no_rope_freq moe_router_topk_scaling_factor "
    "moe_expert_capacity_factor": "the learner would compute another model than the sampler does",
    "tp_comm_overlap hierarchical_context_parallel_sizes": (
        "Burnish does not set up the buffers or the process groups that it needs"
    ),
}
_ONLY = {
    "moe_router_score_function": "softmax",
    "softmax_type": "vanilla",
    "attention_cp_layout": "zigzag",
}
_OF_THE_ENGINE = (
    "fp8 fp4 moe_grouped_gemm moe_permute_fusion cpu_offloading cp_comm_type attention_backend "
    "use_te_activation_func gradient_accumulation_fusion"
)
"""Local layers would ignore these, or fail."""


def check(options: Mapping[str, Any], engine: bool) -> None:
    """`engine` is whether the layers are Transformer Engine's."""
    fields = {field.name: field for kind in _KINDS for field in dataclasses.fields(kind)}
    for name, value in options.items():
        if name not in fields:
            hint = did_you_mean(name, fields)
            raise UserError(f"`train.backend_options`: Megatron has no option `{name}`. {hint}")
        typed(fields[name], value)
        for names, why in _REFUSED.items():
            if name in names.split() and value:
                raise refusal(name, why)
        if value != _ONLY.get(name, value):
            raise refusal(name, f"here it can only be {_ONLY[name]}")
        if name in _OF_THE_ENGINE.split() and value and not engine:
            raise refusal(name, "it needs Transformer Engine's layers, and these are local ones")
    if options.get("recompute_method") == "block" and not options.get("recompute_granularity"):
        raise refusal("recompute_method", "it needs a `recompute_granularity` of full")


def typed(field: dataclasses.Field[Any], value: Any) -> Any:
    """A config file can only name a member of an enum, or a dtype."""
    if not isinstance(value, str):
        return value
    if isinstance(field.default, Enum):
        members = type(field.default).__members__
        if value not in members:
            raise refusal(field.name, f"it can be {', '.join(members)}")
        return members[value]
    kind = str(field.type)
    if "torch.dtype" in kind:
        return getattr(torch, value.removeprefix("torch."), value)
    if re.search(r"\b(int|float|bool|Callable)\b", kind) and not re.search(
        r"\bstr\b|Literal", kind
    ):
        raise refusal(field.name, "it does not take text")
    return value


def refusal(name: str, why: str) -> UserError:
    return UserError(f"`train.backend_options` cannot set `{name}` so: {why}.")
