"""Decoder layers of Llama's form, each as one call of C."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.kernels.cpu.library import CLayerWeights, CLinear, CNorm, address, library
from burnish.kernels.cpu.operators import CpuDecodeLayout, Panels
from burnish.model import hf_internals
from burnish.model.activation_cache import Recording
from burnish.model.attention import (
    AttentionLayout,
    AttentionMaskRule,
    AttentionSpec,
    ScoreTransform,
)

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""By name: other families give the same names to parts that compute something else."""


class LlamaLayerParts(NamedTuple):
    """h = x + output(attention(norm(x))), then h + down(silu(gate(n)) * up(n)) with n = norm(h)."""

    linears: list[nn.Linear]
    """Query, key, value, output, gate, up, down."""
    norms: list[tuple[Tensor | None, float]]
    """Each RMSNorm's gain and epsilon: before attention, before the MLP, of queries, of keys."""
    heads: int
    scale: float


def forms(module: PreTrainedModel) -> dict[nn.Module, LlamaLayerParts]:
    """Of the layers that are stock ones, with stock linear layers in them."""
    config = module.config
    if config.model_type not in _FAMILIES or config.hidden_act != "silu":
        return {}
    layers = hf_internals.decoder_layers(module)
    found = {m: _form(m) for m in layers if type(m).__module__.startswith("transformers.models.")}
    return {m: form for m, form in found.items() if all(type(x) is nn.Linear for x in form.linears)}


def layer_inputs(
    inputs: Mapping[str, Any],
) -> tuple[AttentionLayout, AttentionMaskRule, tuple[Tensor, Tensor]]:
    """From the keyword arguments of a layer's `forward`. The last is RoPE's cosine and sine."""
    return inputs["burnish_layout"], inputs["attention_mask"], inputs["position_embeddings"]


def _form(layer: Any) -> LlamaLayerParts:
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
    """A `forward` for each layer that has the form. `panels` holds each linear layer's `Panels`."""
    found = forms(module).items()
    return {layer: _Fused(layer.forward, form, panels, recording) for layer, form in found}


class _Fused:
    def __init__(
        self,
        stock: Callable[..., Tensor],
        form: LlamaLayerParts,
        panels: Mapping[nn.Linear, Panels],
        recording: Recording | None,
    ) -> None:
        self._stock = stock
        self._form = form
        self._recording = recording
        self._panels = [panels[linear] for linear in form.linears]
        self._weights = CLayerWeights(
            (CLinear * 7)(*(p.struct for p in self._panels)),
            (CNorm * 4)(*(CNorm(address(gain), eps) for gain, eps in form.norms)),
        )
        self._widest = max(p.width for p in self._panels)

    def __call__(self, hidden: Tensor, **inputs: Any) -> Tensor:
        layout, rule, (cos, sin) = layer_inputs(inputs)
        if not isinstance(layout, CpuDecodeLayout):  # a prefill
            return self._stock(hidden, **inputs)
        form, rows, stores = self._form, layout.batch.rows, layout.next_stores()
        if cos.shape != (1, rows, stores.keys.shape[2]):
            raise NotImplementedError("RoPE does not cover a whole head")
        kept = [self._recording.reserve(m, rows) if self._recording else None for m in form.linears]
        products = [
            x if x is not None and len(x) == rows else hidden.new_empty(rows, panels.width)
            for x, panels in zip(kept, self._panels, strict=True)
        ]
        result = hidden.new_empty(hidden.shape)
        scratch = (hidden.new_empty(rows, self._widest), hidden.new_empty(rows, self._widest))
        tensors = (result, hidden.contiguous(), cos.contiguous(), sin.contiguous(), *scratch)
        library().layer(
            self._weights,
            layout.batch,
            layout.describe(
                form.heads, stores, AttentionSpec(ScoreTransform(form.scale, None), rule, None)
            ),
            (ctypes.c_void_p * 7)(*(x.data_ptr() for x in products)),
            *map(address, tensors),
        )
        for part, whole in zip(kept, products, strict=True):
            if part is not None and part is not whole:  # the tape ends within this pass
                part.copy_(whole[: len(part)])
        return result
