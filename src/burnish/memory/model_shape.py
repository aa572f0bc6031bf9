"""The sizes of a model that decide its memory."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import torch

from burnish.config.scale import ParallelConfig
from burnish.config.schema import LoraConfig, ModelConfig
from burnish.distributed.layouts import LayoutConstraints
from burnish.memory.parameter_counts import ParameterClass, count_kinds
from burnish.model import hf_internals, loading, lora, moe_experts
from burnish.model.positions import context_length

_NORMS = 6
"""Hidden states that a layer's two norms keep for the backward pass."""
_GATING = 1.25
"""An activation function keeps one more of what the linear layers do."""


class ActivationSizes(NamedTuple):
    """Values that a layer keeps for the backward pass, on average."""

    narrow: float
    """Between the blocks."""
    wide: float
    """Within them. Tensor parallelism divides these."""


class ModelShape:
    def __init__(self, settings: ModelConfig) -> None:
        self._module = module = loading.load_skeleton(settings)
        self._config = module.config.get_text_config()
        self.name, self.layouts = (
            type(module).__name__,
            LayoutConstraints(loading.load_skeleton(settings)),
        )
        self.parameters = sum(weight.numel() for weight in module.parameters())
        self.layers = max(1, len(hf_internals.layer_stack(module)))
        self.width: int = self._config.hidden_size
        self.vocabulary: int = self._config.vocab_size
        self.context = context_length(module.config)
        self.products = (
            sum(m.out_features for m in hf_internals.linear_layers(module)) + self.vocabulary
        )
        """Values that a token leaves on the tape of `rollout.reuse_tokens`."""
        self.per_token = self._per_token()
        if settings.lora != LoraConfig():
            with torch.device("meta"):
                lora.add_adapter(module, settings.lora, seed=0)
        self._kinds: dict[object, Counter[ParameterClass]] = {}

    def kinds(self, layout: ParallelConfig) -> Counter[ParameterClass]:
        """How many values there are of each."""
        key = (layout.tensor > 1, layout.expert > 1, layout.pipeline, layout.virtual_stages)
        if key not in self._kinds:
            self._kinds[key] = count_kinds(self._module, layout)
        return self._kinds[key]

    @cached_property
    def cached(self) -> int:
        """Values that a token takes in the KV cache."""
        config, heads = self._config, getattr(self._config, "num_attention_heads", 1)
        usual = getattr(config, "head_dim", None) or self.width // heads
        key, value = (getattr(config, f"{x}_head_dim", usual) for x in ("qk", "v"))
        return self.layers * (getattr(config, "num_key_value_heads", None) or heads) * (key + value)

    def _per_token(self) -> ActivationSizes:
        stack = hf_internals.layer_stack(self._module)
        banks, chosen = moe_experts.banks(stack), getattr(self._config, "num_experts_per_tok", 0)
        dense = [x for name, x in stack.named_parameters() if name.endswith(".weight")]
        wide = _GATING * sum(x.numel() / self.width for x in dense if x.dim() == 2)
        for bank in banks:  # a chosen expert also has copies of its input and its result
            own = sum(x.numel() / len(x) for x in bank.parameters()) / self.width
            wide += chosen * (_GATING * own + 3 * self.width)
        return ActivationSizes(_NORMS * self.width, wide / self.layers)
