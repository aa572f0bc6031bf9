"""Fused decoding for Llama-style models: each decoder layer runs as one call into C (layer.h)."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.kernels.cpu.library import CLayerWeights, CLinear, CNorm, address, library
from burnish.kernels.cpu.operators import CpuDecodeLayout, PanelMatmul
from burnish.model import hf_internals
from burnish.model.activation_cache import Recording
from burnish.model.attention import (
    AttentionLayout,
    AttentionMaskRule,
    AttentionSpec,
    ScoreTransform,
)

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""Listed by name, because other families use the same attribute names for other computations."""


class LlamaLayerParts(NamedTuple):
    """The submodules and constants of a Llama-style decoder layer.

    The layer computes h = x + output(attention(norm(x))), and then h + down(silu(gate(n)) * up(n))
    with n = norm(h).
    """

    linears: list[nn.Linear]
    """Query, key, value, output, gate, up, down."""
    norms: list[tuple[Tensor | None, float]]
    """Each RMSNorm's weight and epsilon: before attention, before the MLP, on queries, on keys."""
    heads: int
    scale: float


def find_fusable_layers(module: PreTrainedModel) -> dict[nn.Module, LlamaLayerParts]:
    """Return the parts of each stock Llama-style layer whose projections are all `nn.Linear`."""
    config = module.config
    if config.model_type not in _FAMILIES or config.hidden_act != "silu":
        return {}
    layers = hf_internals.decoder_layers(module)
    found = {
        m: _layer_parts(m) for m in layers if type(m).__module__.startswith("transformers.models.")
    }
    return {
        m: parts for m, parts in found.items() if all(type(x) is nn.Linear for x in parts.linears)
    }


def layer_inputs(
    inputs: Mapping[str, Any],
) -> tuple[AttentionLayout, AttentionMaskRule, tuple[Tensor, Tensor]]:
    """Extract the layout, the mask rule and RoPE's (cos, sin) from a layer's keyword arguments."""
    return inputs["burnish_layout"], inputs["attention_mask"], inputs["position_embeddings"]


def _layer_parts(layer: Any) -> LlamaLayerParts:
    attention, mlp = layer.self_attn, layer.mlp
    linears = [getattr(attention, f"{name}_proj") for name in "qkvo"]
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [getattr(attention, f"{name}_norm", None) for name in "qk"]
    return LlamaLayerParts(
        [*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj],
        [(norm.weight, norm.variance_epsilon) if norm else (None, 0.0) for norm in norms],
        attention.config.num_attention_heads,
        attention.scaling,
    )


def fused_layers(
    module: PreTrainedModel, panels: Mapping[nn.Linear, Any], recording: Recording | None
) -> hf_internals.Forwards:
    """Return a fused `forward` for each layer that can have one.

    `panels` maps each linear layer to its `PanelMatmul`.
    """
    found = find_fusable_layers(module).items()
    return {layer: _FusedLayer(layer.forward, parts, panels, recording) for layer, parts in found}


class _FusedLayer:
    """A decoder layer's `forward` that runs decode steps in C, and prefills in PyTorch."""

    def __init__(
        self,
        stock: Callable[..., Tensor],
        parts: LlamaLayerParts,
        panels: Mapping[nn.Linear, PanelMatmul],
        recording: Recording | None,
    ) -> None:
        self._stock = stock
        self._parts = parts
        self._recording = recording
        self._panels = [panels[linear] for linear in parts.linears]
        self._weights = CLayerWeights(
            (CLinear * 7)(*(p.struct for p in self._panels)),
            (CNorm * 4)(*(CNorm(address(gain), eps) for gain, eps in parts.norms)),
        )
        self._widest = max(p.width for p in self._panels)

    def __call__(self, hidden: Tensor, **inputs: Any) -> Tensor:
        layout, rule, (cos, sin) = layer_inputs(inputs)
        if not isinstance(layout, CpuDecodeLayout):  # This pass is a prefill.
            return self._stock(hidden, **inputs)
        parts, rows, layer_cache = self._parts, layout.batch.rows, layout.next_layer_cache()
        if cos.shape != (1, rows, layer_cache.keys.shape[2]):
            raise NotImplementedError("the fused layer does not support partial RoPE")
        cache_buffers = [
            self._recording.reserve(m, rows) if self._recording else None for m in parts.linears
        ]
        products = [
            x if x is not None and len(x) == rows else hidden.new_empty(rows, panels.width)
            for x, panels in zip(cache_buffers, self._panels, strict=True)
        ]
        result = hidden.new_empty(hidden.shape)
        scratch = (hidden.new_empty(rows, self._widest), hidden.new_empty(rows, self._widest))
        tensors = (result, hidden.contiguous(), cos.contiguous(), sin.contiguous(), *scratch)
        library().layer(
            self._weights,
            layout.batch,
            layout.attention_struct(
                parts.heads,
                layer_cache,
                AttentionSpec(ScoreTransform(parts.scale, None), rule, None),
            ),
            (ctypes.c_void_p * 7)(*(x.data_ptr() for x in products)),
            *map(address, tensors),
        )
        for buffer, product in zip(cache_buffers, products, strict=True):
            # The activation cache fills up in this pass.
            if buffer is not None and buffer is not product:
                buffer.copy_(product[: len(buffer)])
        return result
