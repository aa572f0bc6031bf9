"""Decoder layers of Llama's form, each as one call of C."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.kernels.cpu import llama
from burnish.kernels.cpu.library import CLayerWeights, CLinear, CNorm, address, library
from burnish.kernels.cpu.operators import CpuDecodeLayout, Panels
from burnish.model import hf_internals
from burnish.model.activation_cache import Recording
from burnish.model.attention import AttentionSpec, ScoreTransform


def fused_layers(
    module: PreTrainedModel, panels: Mapping[nn.Linear, Any], recording: Recording | None
) -> hf_internals.Forwards:
    """A `forward` for each layer that has the form. `panels` holds each linear layer's `Panels`."""
    forms = llama.forms(module).items()
    return {layer: _Fused(layer.forward, form, panels, recording) for layer, form in forms}


class _Fused:
    def __init__(
        self,
        stock: Callable[..., Tensor],
        form: llama.LlamaLayerParts,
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
        layout, rule, (cos, sin) = llama.layer_inputs(inputs)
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
