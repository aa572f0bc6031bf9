"""The Megatron-Core training backend, and the checks that it supports a config and a model.

Megatron is slow to import, so only the learner's ranks import it. The driver can then reject an
unsupported config without that wait.
"""

import importlib.util
import logging
import sys
import warnings
from collections.abc import Iterator

import torch
from transformers import PreTrainedModel

from burnish.backends import Backend
from burnish.config.schema import Config
from burnish.distributed.parallel_dims import ParallelDims
from burnish.errors import UserError
from burnish.learner.sharded_model import ShardedPlacement
from burnish.model import hf_config, hf_layers, moe

log = logging.getLogger(__name__)

_FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3-MoE"}
_SETTING = "train.backend=megatron"
_IGNORED_WARNINGS = "(?s).*(not installed|deprecated|experimental)"


class MegatronBackend(Backend):
    """Trains with Megatron-Core's model, schedules and optimizer: `train.backend=megatron`."""

    def check_supported(self, policy: PreTrainedModel, teacher: PreTrainedModel | None) -> None:
        config = self.config
        if feature := next(_unsupported_features(config), None):
            raise UserError(
                f"{_SETTING} does not support {feature}. Remove it, or use train.backend=torch."
            )
        for key, module in {"model.name": policy, "algorithm.teacher": teacher}.items():
            if module and (problem := next(_unsupported_architecture(module), None)):
                advice = "Use train.backend=torch."
                raise UserError(f"`{key}`: {_SETTING} cannot run {problem}. {advice}")
        if not (importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.core")):
            python = "" if sys.version_info >= (3, 12) else "Python 3.12 or newer, and "
            install = "pip install 'burnish[megatron]'"
            raise UserError(f"{_SETTING} needs {python}the extra `megatron`. Run: {install}")
        if not self._recomputes_all_layers() and config.train.activation_checkpointing is True:
            raise UserError(
                "train.activation_checkpointing=true would do nothing: `train.backend_options` "
                "already sets what is recomputed. Remove one of the two settings."
            )
        log.info("Megatron does not share prefixes, so it computes a prompt once per response.")
        if moe.expert_modules(policy):
            log.info("The Megatron backend does not report `moe/` metrics.")
            if config.parallel.tensor > 1 and not config.parallel.sequence:
                log.info("Sequence parallelism is turned on, since Megatron needs it for MoE.")

    def create_placement(self, local_processes: int, dims: ParallelDims) -> ShardedPlacement:
        try:  # Megatron always creates its tensors on the current CUDA device.
            current = torch.device(torch.cuda.current_device()).type
        except (AssertionError, RuntimeError):
            current = None
        if current != dims.device.type:
            raise UserError(f"{_SETTING} runs only on GPUs. On a CPU, use train.backend=torch.")
        # Every rank would repeat these warnings. One log line says which layers are in use.
        warnings.filterwarnings("ignore", _IGNORED_WARNINGS, module="megatron")
        logging.getLogger("megatron").setLevel(logging.ERROR)
        from burnish.backends.megatron.sharded_model import MegatronPlacement

        return MegatronPlacement(self.config, local_processes, dims, self._recomputes_all_layers())

    def _recomputes_all_layers(self) -> bool:
        options = self.config.train.backend_options
        granularity, method = options.get("recompute_granularity"), options.get("recompute_method")
        return granularity is None or (granularity == "full" and method != "block")


BACKEND = MegatronBackend


def _unsupported_features(config: Config) -> Iterator[str]:
    if config.model.lora.rank:
        yield "LoRA (`model.lora.rank`)"
    if config.moe.replay:
        yield "routing replay (`moe.replay`)"
    if config.moe.aux_coef:
        yield "`moe.aux_coef` (it has its own `moe_aux_loss_coeff` in `train.backend_options`)"
    if config.moe.z_coef:
        yield "`moe.z_coef` (it has its own `moe_z_loss_coeff` in `train.backend_options`)"
    if config.parallel.shards:
        yield "HSDP (`parallel.shards`)"


def _unsupported_architecture(module: PreTrainedModel) -> Iterator[str]:
    architecture = module.config
    if architecture.model_type not in _FAMILIES:
        yield f"{type(module).__name__}, only {', '.join(_FAMILIES.values())}"
    if architecture.hidden_act != "silu":
        yield f"a model with the activation {architecture.hidden_act}"
    if any(getattr(architecture, key, False) for key in ("attention_bias", "mlp_bias")):
        yield "a model with `attention_bias` or `mlp_bias`"
    attentions = (layer.self_attn for layer in hf_layers.layer_stack(module))
    if any(getattr(attention, "sliding_window", None) for attention in attentions):
        yield "a model with a sliding window"
    if hf_config.rope_switch_length(module) is not None:
        yield "a model whose RoPE depends on the input's length"
