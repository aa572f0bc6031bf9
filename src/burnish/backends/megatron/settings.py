"""Builds Megatron's configs from the model, the run's settings and `train.backend_options`."""

import dataclasses
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from transformers import PreTrainedModel

from burnish.config.schema import Config
from burnish.distributed.placement import stage_layer_ranges
from burnish.errors import UserError, did_you_mean, first_line
from burnish.model import hf_layers, moe
from burnish.model.device import choose_dtype

_PIPELINE_LAYOUT_OPTIONS = {
    "pipeline_model_parallel_layout",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
}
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
    "loss_scale": "only float16 needs it, and this backend does not use float16",
    "rotary_interleaved window_size attn_logit_softcapping layernorm_zero_centered_gamma "
    "apply_residual_connection_post_layernorm no_rope_freq moe_router_topk_scaling_factor "
    "moe_expert_capacity_factor": "the learner would compute another model than the sampler does",
    "tp_comm_overlap hierarchical_context_parallel_sizes": (
        "Burnish does not set up the buffers or the process groups that it needs"
    ),
}
"""The unsupported Megatron options, each with the reason that its error message gives.

A key lists the names of one or more options, separated by spaces.
"""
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


class MegatronConfigs:
    """A factory for Megatron's transformer, data-parallel and optimizer configs."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self._config, self._device = config, device
        self._options = config.train.backend_options
        self.dtype = choose_dtype(config.model.dtype, device)
        if self.dtype == torch.float16:
            raise UserError(
                "The Megatron backend cannot train in float16. Set model.dtype=float32."
            )
        default = "transformer_engine" if HAVE_TE and device.type == "cuda" else "local"
        self._implementation = self._options.get("transformer_impl", default)
        if self._implementation not in (choices := {"local", default}):
            raise _option_error("transformer_impl", f"here it can be {' or '.join(choices)}")
        self.use_te = self._implementation != "local"
        """Whether the layers come from Transformer Engine."""
        _check_options(self._options, self.use_te)
        can_distribute = device.type == "cuda" and config.train.optimizer == "adamw"
        distributed = self._options.get("use_distributed_optimizer", can_distribute)
        self.uses_distributed_optimizer = bool(distributed)

    def transformer(self, module: PreTrainedModel) -> TransformerConfig:
        """Build a new `TransformerConfig` for `module`.

        Models cannot share a config, because Megatron stores a model's callbacks in its config.
        """
        layout, has_experts = self._config.parallel, bool(moe.expert_modules(module))
        fixed = {
            **_architecture(module),
            **self._precision(),
            "tensor_model_parallel_size": layout.tensor,
            "sequence_parallel": layout.tensor > 1 and (layout.sequence or has_experts),
            "pipeline_model_parallel_size": layout.pipeline,
            "virtual_pipeline_model_parallel_size": virtual_stages(self._config),
            "context_parallel_size": layout.context,
            "expert_model_parallel_size": layout.expert,
            "expert_tensor_parallel_size": 1,
            "pipeline_dtype": self.dtype,
            "variable_seq_lengths": layout.pipeline > 1,
            "calculate_per_token_loss": False,
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
        }
        fusions = ("bias_activation_fusion", "apply_rope_fusion", "moe_grouped_gemm")
        defaults: dict[str, Any] = {
            **dict.fromkeys(fusions, self.use_te),
            "transformer_impl": self._implementation,
            "use_cpu_initialization": self._device.type == "cpu",
            "moe_token_dispatcher_type": "alltoall",
            "moe_router_dtype": "fp32",
        }
        if self._options.get("recompute_granularity", "full") == "full":
            defaults |= {"recompute_method": "uniform", "recompute_num_layers": 1}
        # With two stages, batched point-to-point messages would be mismatched.
        if layout.virtual_stages > 1:
            defaults |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
        if layout.pipeline > 1 and not _PIPELINE_LAYOUT_OPTIONS & self._options.keys():
            stages = "|".join("t" * len(part) for part in stage_layer_ranges(module, layout))
            defaults["pipeline_model_parallel_layout"] = f"E{stages}L"
        return self._make(TransformerConfig, fixed, defaults)

    def data_parallel(self) -> DistributedDataParallelConfig:
        fixed = {"num_distributed_optimizer_instances": 1}
        defaults = {"use_distributed_optimizer": self.uses_distributed_optimizer}
        defaults["grad_reduce_in_fp32"] = True
        return self._make(DistributedDataParallelConfig, fixed, defaults)

    def optimizer(self) -> OptimizerConfig:
        train = self._config.train
        fixed = self._precision() | {
            "optimizer": "adam" if train.optimizer == "adamw" else "sgd",
            "lr": train.lr,
            "weight_decay": train.weight_decay,
            "adam_beta1": train.betas[0],
            "adam_beta2": train.betas[1],
            "adam_eps": train.eps,
            "sgd_momentum": 0.0,
            "clip_grad": train.max_grad_norm or 0.0,
        }
        if self.uses_distributed_optimizer and train.optimizer == "sgd":
            raise _option_error("use_distributed_optimizer", "it needs train.optimizer=adamw")
        defaults = {"use_distributed_optimizer": self.uses_distributed_optimizer}
        return self._make(OptimizerConfig, fixed, defaults)

    def _precision(self) -> dict[str, Any]:
        return {"params_dtype": self.dtype, "bf16": self.dtype == torch.bfloat16, "fp16": False}

    def _make(self, kind: Any, fixed: Mapping[str, Any], defaults: Mapping[str, Any]) -> Any:
        """Build a config. The user's options may override `defaults`, but not `fixed`."""
        fields = {field.name: field for field in dataclasses.fields(kind)}
        given = {n: _convert_option(fields[n], x) for n, x in self._options.items() if n in fields}
        for name in given.keys() & fixed.keys():
            if given[name] != fixed[name]:
                source = "the model, or a key of `parallel`, `train` or `model`"
                raise _option_error(name, f"{source}, makes it {fixed[name]}")
        try:
            return kind(**{**defaults, **given, **fixed})
        except (AssertionError, ValueError, TypeError, ImportError) as error:
            raise UserError(f"Megatron refuses its {kind.__name__}: {first_line(error)}") from None


def virtual_stages(config: Config) -> int | None:
    """Return the number of virtual stages as Megatron takes it: None if there is only one."""
    return config.parallel.virtual_stages if config.parallel.virtual_stages > 1 else None


def _architecture(module: PreTrainedModel) -> dict[str, Any]:
    """Translate the architecture of a `transformers` model into `TransformerConfig` fields."""
    hf_config, layers = module.config, hf_layers.layer_stack(module)
    attention: Any = layers[0].self_attn
    found = {
        "num_layers": len(layers),
        "hidden_size": hf_config.hidden_size,
        "ffn_hidden_size": hf_config.intermediate_size,
        "num_attention_heads": hf_config.num_attention_heads,
        "num_query_groups": hf_config.num_key_value_heads,
        "kv_channels": attention.head_dim,
        # YaRN multiplies both queries and keys by `attention_scaling`.
        "softmax_scale": attention.scaling * module.model.rotary_emb.attention_scaling**2,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf_config.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": attention.q_proj.bias is not None,
        "qk_layernorm": hasattr(attention, "q_norm"),
    }
    if not (moe_layers := moe.expert_modules(module)):
        return found
    return found | {
        "num_moe_experts": moe_layers[0].num_experts,
        "moe_ffn_hidden_size": hf_config.moe_intermediate_size,
        "moe_layer_freq": [len(moe.expert_modules(layer)) for layer in layers],
        "moe_router_topk": hf_config.num_experts_per_tok,
        "moe_router_pre_softmax": not hf_config.norm_topk_prob,
    }


def _check_options(options: Mapping[str, Any], use_te: bool) -> None:
    """Reject unknown or unsupported options. `use_te` is whether Transformer Engine is in use."""
    fields = {field.name: field for kind in _CONFIG_CLASSES for field in dataclasses.fields(kind)}
    for name, value in options.items():
        if name not in fields:
            hint = did_you_mean(name, fields)
            raise UserError(f"`train.backend_options`: Megatron has no option `{name}`. {hint}")
        _convert_option(fields[name], value)
        for names, reason in _UNSUPPORTED.items():
            if name in names.split() and value:
                raise _option_error(name, reason)
        if value != _FIXED_VALUES.get(name, value):
            raise _option_error(name, f"the only supported value is {_FIXED_VALUES[name]}")
        if name in _NEEDS_TE.split() and value and not use_te:
            raise _option_error(name, "it needs Transformer Engine's layers, not the local ones")
    if options.get("recompute_method") == "block" and not options.get("recompute_granularity"):
        raise _option_error("recompute_method", "it needs a `recompute_granularity` of full")


def _convert_option(field: dataclasses.Field[Any], value: Any) -> Any:
    """Convert a string from a config file to the enum member or dtype that `field` expects."""
    if not isinstance(value, str):
        return value
    if isinstance(field.default, Enum):
        members = type(field.default).__members__
        if value not in members:
            raise _option_error(field.name, f"it can be {', '.join(members)}")
        return members[value]
    kind = str(field.type)
    if "torch.dtype" in kind:
        return getattr(torch, value.removeprefix("torch."), value)
    takes_string = re.search(r"\bstr\b|Literal", kind)
    if re.search(r"\b(int|float|bool|Callable)\b", kind) and not takes_string:
        raise _option_error(field.name, "it does not take a string")
    return value


def _option_error(name: str, reason: str) -> UserError:
    return UserError(f"`train.backend_options` cannot use this value of `{name}`: {reason}.")
