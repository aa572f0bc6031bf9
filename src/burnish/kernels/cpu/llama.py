"""Fused inference for Llama-style models: the decoder layers run in C (layer.h)."""

import ctypes
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.kernels.activation_cache import RecordedMatmul
from burnish.kernels.cpu.library import (
    CAttention,
    CDecoder,
    CLayerWeights,
    CLinear,
    CNorm,
    address,
    addresses,
    library,
)
from burnish.kernels.cpu.operators import CpuPagedLayout
from burnish.model import hf_attention, hf_layers
from burnish.model.attention import AttentionSpec
from burnish.model.hf_config import rope_switch_length
from burnish.model.network import FusedModel, Network

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""The model types that the C kernels implement. Another type is not recognized by its attribute
names, because it may compute something else under the same names."""
_STOCK_MODULES = {f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES}


def fused_layers(module: PreTrainedModel, matmuls: Mapping[nn.Linear, Any]) -> FusedModel:
    """Return a `forward` that runs in one C call, for each Llama-style layer of `module`.

    A stock text model that has only such layers also gets one C call for its whole forward pass.
    `matmuls` maps each linear layer to its `PanelMatmul`, which may be in a `RecordedMatmul`.
    """
    layers = {x: _FusedLayer(x, matmuls) for x in find_fusable_layers(module, matmuls)}
    is_all_fusable = (
        type(module).__module__ in _STOCK_MODULES
        and list(layers) == hf_layers.decoder_layers(module)
        and module.get_output_embeddings() in matmuls
        and rope_switch_length(module) is None
    )
    return FusedModel(
        dict(layers.items()), _LlamaDecoder(module, layers) if is_all_fusable else None
    )


def find_fusable_layers(
    module: PreTrainedModel, prepacked: Collection[nn.Linear]
) -> list[nn.Module]:
    """Return the stock Llama-style layers whose projections are all among the `prepacked` ones."""
    return [
        layer
        for layer in hf_layers.decoder_layers(module)
        if is_stock_llama_layer(layer) and all(x in prepacked for x in _projections(layer))
    ]


def is_stock_llama_layer(layer: Any) -> bool:
    """Return whether `layer` is one of the Llama-style layers of `transformers`, with SwiGLU."""
    return type(layer).__module__ in _STOCK_MODULES and layer.mlp.config.hidden_act == "silu"


def is_batch_invariant(network: Network) -> bool:
    """Return whether the sampler's results for a token are the same, bit for bit, in any batch.

    That holds if every layer and the head run in the C kernels. PyTorch's own matmuls and
    activation functions round differently for different batch sizes.
    """
    fused = find_fusable_layers(network.module, network.prepackable_layers())
    return (
        network.uses_prepacked_weights
        and network.kernels.fuse is fused_layers
        and fused == hf_layers.decoder_layers(network.module)
        and network.head.weight is not None
    )


def _projections(layer: Any) -> list[nn.Linear]:
    """Return a layer's linear layers: query, key, value, output, gate, up and down."""
    in_attention = [getattr(layer.self_attn, f"{name}_proj") for name in "qkvo"]
    return [*in_attention, layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj]


class _FusedLayer:
    """A decoder layer's `forward` that runs in C, over the paged KV cache.

    The layer computes h = x + output(attention(norm(x))), and then h + down(silu(gate(n)) * up(n))
    with n = norm(h). Some families also have RMSNorms on the queries and the keys.
    """

    def __init__(self, layer: Any, matmuls: Mapping[nn.Linear, Any]) -> None:
        attention, dim = layer.self_attn, layer.self_attn.head_dim
        self._heads, self._scale = attention.config.num_attention_heads, attention.scaling
        self.head_dim: int = dim
        own = [matmuls[linear] for linear in _projections(layer)]
        cached = [m.cached for m in own if isinstance(m, RecordedMatmul)]
        self._current_pass = cached[0].current if cached else None
        self._panels: list[Any] = [m.inner for m in own] if cached else own
        self.dtype: torch.dtype = self._panels[0].dtype
        widths = [panels.width for panels in self._panels]
        self.scratch_width = sum(widths) + 2 * max(widths)
        self._no_keys = torch.empty(1, widths[1] // dim, 0, dim, dtype=self.dtype)
        """An empty tensor that tells the KV cache the shape and dtype of this layer's entries."""
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [getattr(attention, f"{name}_norm", None) for name in "qk"]
        self.weights = CLayerWeights(
            (CLinear * 7)(*(panels.struct for panels in self._panels)),
            (CNorm * 4)(*map(_norm_struct, norms)),
            (ctypes.c_void_p * 7)(*addresses(self.dtype, *(x.delegate_saving() for x in cached))),
        )

    def __call__(self, hidden: Tensor, **inputs: Any) -> Tensor:
        layout: CpuPagedLayout = inputs["burnish_layout"]
        cos, sin = inputs["position_embeddings"]
        self.check_rope(cos, layout.batch.rows)
        result = hidden.new_empty(hidden.shape)
        scratch = hidden.new_empty(layout.batch.rows, self.scratch_width, dtype=self.dtype)
        tensors = (result, hidden.contiguous(), cos.contiguous(), sin.contiguous())
        attention = self.attention_struct(layout, self.attention_spec(inputs))
        library(self.dtype).layer(
            self.weights,
            layout.batch,
            attention,
            *map(address, tensors),
            address(scratch, self.dtype),
            self.saved_rows_address(),
        )
        return result

    def check_rope(self, cos: Tensor, rows: int) -> None:
        if cos.shape != (1, rows, self.head_dim):
            raise NotImplementedError("the fused layer does not support partial RoPE")

    def attention_spec(self, inputs: Mapping[str, Any]) -> AttentionSpec:
        """Return the attention's settings, given the keyword arguments of the layer's `forward`."""
        return AttentionSpec(inputs["attention_mask"], self._scale)

    def attention_struct(self, layout: CpuPagedLayout, spec: AttentionSpec) -> CAttention:
        """Return the attention's arguments for C. Each layer calls this once per pass, in order."""
        layer_cache = layout.next_layer_cache(self._no_keys, self._no_keys)
        return layout.attention_struct(self._heads, layer_cache, spec)

    def saved_rows_address(self) -> int | None:
        """Return the address of the list of this pass's rows in the activation cache, if any."""
        return self._current_pass.rows.data_ptr() if self._current_pass else None


class _LlamaDecoder:
    """The forward pass of a model whose layers are all fused, up to the LM head, in one C call.

    In small batches, the `forward` of `transformers` spends much of its time on masks and wrappers.
    So the constructor runs that `forward` once, with stand-ins for the layers, to find each layer's
    attention mask. Hooks on the decoder layers and their submodules do not run.
    """

    def __init__(self, module: Any, layers: Mapping[nn.Module, _FusedLayer]) -> None:
        self._specs: dict[_FusedLayer, AttentionSpec] = {}
        stand_ins = {
            layer: partial(self._note_attention_spec, fused) for layer, fused in layers.items()
        }
        token, no_layout = torch.zeros(1, dtype=torch.long), cast(Any, None)
        with hf_layers.override_forwards(stand_ins):
            module.model(**hf_attention.packed_inputs(token, token, no_layout))
        self._embed, rope = module.model.embed_tokens, module.model.rotary_emb
        self._first = next(iter(self._specs))
        self._scratch_width = max(x.scratch_width for x in self._specs)
        self._struct = CDecoder(
            (CLayerWeights * len(layers))(*(fused.weights for fused in self._specs)),
            address(rope.inv_freq),
            len(layers),
            rope.attention_scaling,
            _norm_struct(module.model.norm),
        )

    def __call__(self, tokens: Tensor, layout: CpuPagedLayout) -> Tensor:
        hidden, dtype = self._embed(tokens), self._first.dtype
        features = torch.empty_like(hidden, dtype=dtype)
        rope_tables = hidden.new_empty(2, len(tokens), self._first.head_dim)
        scratch = features.new_empty(len(tokens), self._scratch_width)
        attentions = [fused.attention_struct(layout, spec) for fused, spec in self._specs.items()]
        library(dtype).decoder(
            self._struct,
            layout.batch,
            (CAttention * len(attentions))(*attentions),
            address(features, dtype),
            address(hidden),
            address(rope_tables),
            address(scratch, dtype),
            self._first.saved_rows_address(),
        )
        return features

    def _note_attention_spec(self, fused: _FusedLayer, hidden: Tensor, **inputs: Any) -> Tensor:
        fused.check_rope(inputs["position_embeddings"][0], rows=1)
        self._specs[fused] = fused.attention_spec(inputs)
        return hidden


def _norm_struct(norm: Any) -> CNorm:
    """Describe an RMSNorm, or its absence, for C."""
    return CNorm(address(norm.weight), norm.variance_epsilon) if norm else CNorm()
