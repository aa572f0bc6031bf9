"""The dimensions of a model that determine its memory use, found without loading its weights."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import torch

from burnish.config.scale import ParallelConfig
from burnish.config.schema import LoraConfig, ModelConfig
from burnish.distributed.layouts import LayoutConstraints
from burnish.memory.parameter_counts import ParameterClass, count_by_class
from burnish.model import hf_internals, loading, lora, moe_experts
from burnish.model.positions import context_length

_NORM_STATES = 6
"""The number of hidden states that a layer's two norms save for the backward pass."""
_GATING_FACTOR = 1.25
"""Scales what the linear layers save, because the activation function saves one more tensor."""


class ActivationSizes(NamedTuple):
    """The values per token that an average layer saves for the backward pass."""

    residual: float
    """Those on the residual stream, between the attention and MLP blocks."""
    inner: float
    """Those inside the blocks. Tensor parallelism splits these."""


class ModelShape:
    """A model's parameter counts and per-token sizes, read from a copy on the meta device."""

    def __init__(self, settings: ModelConfig) -> None:
        self._module = module = loading.load_skeleton(settings)
        self._config = module.config.get_text_config()
        self.name = type(module).__name__
        self.layouts = LayoutConstraints(loading.load_skeleton(settings))
        self.parameters = sum(weight.numel() for weight in module.parameters())
        self.layers = max(1, len(hf_internals.layer_stack(module)))
        self.hidden_size: int = self._config.hidden_size
        self.vocabulary: int = self._config.vocab_size
        self.max_positions = context_length(module.config)
        self.linear_outputs = (
            sum(m.out_features for m in hf_internals.linear_layers(module)) + self.vocabulary
        )
        """The values per token in the activation cache (`rollout.reuse_tokens`)."""
        self.activations = self._count_activations()
        if settings.lora != LoraConfig():
            with torch.device("meta"):
                lora.add_adapter(module, settings.lora, seed=0)
        self._kinds: dict[object, Counter[ParameterClass]] = {}

    def kinds(self, layout: ParallelConfig) -> Counter[ParameterClass]:
        """Count the parameters in each `ParameterClass` under this parallel layout."""
        key = (layout.tensor > 1, layout.expert > 1, layout.pipeline, layout.virtual_stages)
        if key not in self._kinds:
            self._kinds[key] = count_by_class(self._module, layout)
        return self._kinds[key]

    @cached_property
    def kv_values(self) -> int:
        """The values per token in the KV cache, over all layers."""
        config, heads = self._config, getattr(self._config, "num_attention_heads", 1)
        head_dim = getattr(config, "head_dim", None) or self.hidden_size // heads
        key, value = (getattr(config, f"{x}_head_dim", head_dim) for x in ("qk", "v"))
        return self.layers * (getattr(config, "num_key_value_heads", None) or heads) * (key + value)

    def _count_activations(self) -> ActivationSizes:
        stack = hf_internals.layer_stack(self._module)
        banks, top_k = moe_experts.banks(stack), getattr(self._config, "num_experts_per_tok", 0)
        dense = [x for name, x in stack.named_parameters() if name.endswith(".weight")]
        inner = _GATING_FACTOR * sum(x.numel() / self.hidden_size for x in dense if x.dim() == 2)
        for bank in banks:  # A chosen expert also saves copies of its input and its output.
            per_expert = sum(x.numel() / len(x) for x in bank.parameters()) / self.hidden_size
            inner += top_k * (_GATING_FACTOR * per_expert + 3 * self.hidden_size)
        return ActivationSizes(_NORM_STATES * self.hidden_size, inner / self.layers)
