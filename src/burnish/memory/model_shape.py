"""The sizes of a model that memory estimates need, computed without loading its weights."""

from collections import Counter
from functools import cache, partial

import torch
from torch import nn
from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.config.schema import LoraConfig, ModelConfig
from burnish.distributed.layouts import LayoutConstraints
from burnish.kernels.cpu.llama import find_fusable_layers
from burnish.memory import accounting
from burnish.memory.accounting import ParameterClass
from burnish.memory.cache_size import CacheSize
from burnish.model import frozen, hf_attention, hf_config, hf_layers, loading, lora, mixers, moe
from burnish.model.cast_weights import find_cast_weights
from burnish.model.experts import find_matrices
from burnish.model.quantized_files import bytes_per_expert_value

_GATING_FACTOR = 1.25
"""A factor on the activations that linear layers save for the backward pass, to account for the
extra tensor that the activation function saves."""


class ModelShape:
    """A model's parameter counts and per-token sizes, read from a copy on the meta device."""

    def __init__(self, settings: ModelConfig) -> None:
        self._module = module = loading.load_skeleton(settings)
        self._config = module.config.get_text_config()
        self.name = type(module).__name__
        self.layouts = LayoutConstraints(loading.load_skeleton(settings))
        self.parameters = module.num_parameters()
        self.frozen_counts = cache(partial(frozen.estimate_weight_counts, settings))
        """A function from the compute dtype to the `WeightCounts` of the model when it is
        frozen."""
        self.layers = max(1, len(hf_layers.layer_stack(module)))
        self.hidden_size: int = self._config.hidden_size
        self.residual_width: int = self.hidden_size * getattr(self._config, "hc_mult", 1)
        """The values per token between layers. Hyper-connections carry several residual streams."""
        self.vocabulary: int = self._config.vocab_size
        self.is_plain_tier = settings.tier == "plain" or _cannot_run_packed(module)
        """Whether the settings or the model's structure already show that it needs the plain tier.
        If this is false, the parity check may still choose that tier."""
        self.max_positions = hf_config.context_length(module.config)
        linears = hf_layers.linear_layers(module)
        self.linear_outputs: int = sum(x.out_features for x in linears) + self.vocabulary
        """The values per token that all the linear layers compute, the head included."""
        self.linear_weights = sum(x.weight.numel() for x in linears)
        """The parameters in the matrices of the linear layers, apart from the head."""
        self.is_fusable = find_fusable_layers(module, linears) == hf_layers.decoder_layers(module)
        """Whether the C kernels can run all of its decoder layers."""
        self.inner_activations = self._count_inner_activations()
        """The values per token that a layer's attention and MLP save for the backward pass."""
        self._quantization = getattr(loading.load_architecture(settings), "quantization_config", {})
        self._expert_values = sum(module.get_parameter(x).numel() for x in find_matrices(module))
        if settings.lora != LoraConfig():
            with torch.device("meta"):
                lora.add_adapter(module, settings.lora, seed=0)
        adapted = lora.find_adapted_experts(module)
        sizes = (sum(x.numel() for x in layer.get_base_layer().parameters()) for layer in adapted)
        self.merged_expert_values = max(sizes, default=0)
        """The parameter count of one layer's fused experts if they have a LoRA adapter, or else 0.
        PEFT merges the adapter into a temporary copy of them."""
        self.hidden_matrices = sum(x.numel() for x in hf_layers.find_hidden_matrices(module))
        """The trainable parameters that Muon would update."""
        self.sampler_bytes = cache(partial(accounting.sampler_bytes, module))
        """A function that returns the bytes of a sampler's own weights, given the compute dtype and
        whether the learner is sharded."""
        self.cache_size = cache(partial(CacheSize.of, module))
        """A function from the compute dtype and the tensor-parallel size to the `CacheSize`."""
        self._cast_weights = find_cast_weights(module, sharded=True)
        self._kinds: dict[object, Counter[ParameterClass]] = {}

    def engine_bytes(self, dtype: torch.dtype) -> float:
        """Return the bytes of the weights in vLLM or SGLang, which keep experts quantized."""
        if not self._quantization:
            return dtype.itemsize * self.parameters
        in_experts = self._expert_values * bytes_per_expert_value(self._quantization)
        return in_experts + dtype.itemsize * (self.parameters - self._expert_values)

    def attention_score_bytes(self, dtype: torch.dtype, max_seq_len: int) -> int:
        """Return the bytes per token that a layer's eager attention saves for the backward pass.

        It is 0 unless the model runs on the plain tier with eager attention.
        """
        scores = accounting.attention_score_bytes(self._module, dtype, max_seq_len)
        return scores * self.is_plain_tier

    def kinds(self, layout: ParallelConfig) -> Counter[ParameterClass]:
        """Count the parameters in each `ParameterClass` under this parallel layout."""
        key = (layout.tensor > 1, layout.expert > 1, layout.pipeline, layout.virtual_stages)
        if key not in self._kinds:
            self._kinds[key] = accounting.count_by_class(self._module, layout, self._cast_weights)
        return self._kinds[key]

    def _count_inner_activations(self) -> float:
        stack = hf_layers.layer_stack(self._module)
        top_k = getattr(self._config, "num_experts_per_tok", 0)
        dense = [x for name, x in stack.named_parameters() if name.endswith(".weight")]
        inner = _GATING_FACTOR * sum(x.numel() / self.hidden_size for x in dense if x.dim() == 2)
        for experts in moe.expert_modules(stack):
            # An expert also saves copies of its input and output.
            per_expert = sum(x.numel() / len(x) for x in experts.parameters()) / self.hidden_size
            inner += top_k * (_GATING_FACTOR * per_expert + 3 * self.hidden_size)
        return inner / self.layers


def _cannot_run_packed(module: PreTrainedModel) -> bool:
    """Whether a model's structure alone shows that it would fail the parity check."""
    try:
        hf_attention.set_attention(module, "eager")
    except NotImplementedError:  # Its attention cannot be replaced by ours.
        return True
    if mixers.find_mixers(module):
        return False
    # Other layers that carry state from token to token would pass it between packed sequences.
    kinds = getattr(module.config.get_text_config(), "layer_types", None) or ()
    return (
        any("attention" not in kind or "linear" in kind for kind in kinds)
        or any(isinstance(x, nn.Conv1d) for x in hf_layers.layer_stack(module).modules())
        or hf_config.scales_by_row_index(module)
        or hf_config.compresses_keys(module)
    )
