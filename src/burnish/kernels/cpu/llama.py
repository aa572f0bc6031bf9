"""Fused inference for Llama-style models: each decoder layer runs as one call into C (layer.h)."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from burnish.kernels.activation_cache import RecordedMatmul
from burnish.kernels.cpu.library import CLayerWeights, CLinear, CNorm, address, library
from burnish.kernels.cpu.operators import CpuPagedLayout
from burnish.model import hf_layers
from burnish.model.attention import AttentionSpec
from burnish.model.network import Network

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""The fusable model types. Others use the same attribute names for other computations."""
_STOCK_MODULES = {f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES}


def fused_layers(module: PreTrainedModel, matmuls: Mapping[nn.Linear, Any]) -> hf_layers.Forwards:
    """Return a `forward` that runs in one C call, for each Llama-style layer of `module`.

    A stock text model that has only such layers gets a shorter `forward` of its own too. `matmuls`
    maps each linear layer to its `PanelMatmul`, which may be in a `RecordedMatmul`.
    """
    layers = {layer: _FusedLayer(layer, matmuls) for layer in find_fusable_layers(module)}
    forwards: hf_layers.Forwards = dict(layers.items())
    is_stock = type(module).__module__ in _STOCK_MODULES
    if is_stock and list(layers) == hf_layers.decoder_layers(module):
        forwards[module] = _FusedModel(module, list(layers.values()))
    return forwards


def find_fusable_layers(module: PreTrainedModel) -> list[nn.Module]:
    """Return the stock Llama-style layers whose projections are all `nn.Linear`."""
    return [
        layer
        for layer in hf_layers.decoder_layers(module)
        if is_stock_llama_layer(layer) and all(type(x) is nn.Linear for x in _projections(layer))
    ]


def is_stock_llama_layer(layer: Any) -> bool:
    """Return whether `layer` is one of the Llama-style layers of `transformers`, with SwiGLU."""
    return type(layer).__module__ in _STOCK_MODULES and layer.mlp.config.hidden_act == "silu"


def is_batch_invariant(network: Network) -> bool:
    """Return whether the sampler's results for a token are the same, bit for bit, in any batch.

    That holds if every layer and the head run in the C kernels. PyTorch's own matmuls and
    activation functions round differently for different batch sizes.
    """
    all_fused = find_fusable_layers(network.module) == hf_layers.decoder_layers(network.module)
    return network.kernels.fuse is fused_layers and all_fused and network.head.weight is not None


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
        self.spec: AttentionSpec | None = None
        """The attention's settings. None until the stock forward pass has supplied the mask."""
        own = [matmuls[linear] for linear in _projections(layer)]
        cached = [m.cached for m in own if isinstance(m, RecordedMatmul)]
        self._current_pass = cached[0].current if cached else None
        self._panels: list[Any] = [m.inner for m in own] if cached else own
        widths = [panels.width for panels in self._panels]
        self.scratch_width = sum(widths) + 2 * max(widths)
        self._no_keys = attention.k_proj.weight.new_empty(1, widths[1] // dim, 0, dim)
        """An empty tensor that tells the KV cache the shape of this layer's keys and values."""
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [getattr(attention, f"{name}_norm", None) for name in "qk"]
        structs = (CNorm(address(n.weight), n.variance_epsilon) if n else CNorm() for n in norms)
        self._weights = CLayerWeights(
            (CLinear * 7)(*(panels.struct for panels in self._panels)),
            (CNorm * 4)(*structs),
            (ctypes.c_void_p * 7)(*(address(x.delegate_saving()) for x in cached)),
        )

    def __call__(self, hidden: Tensor, **inputs: Any) -> Tensor:
        layout: CpuPagedLayout = inputs["burnish_layout"]
        rows, (cos, sin) = layout.batch.rows, inputs["position_embeddings"]
        if cos.shape != (1, rows, self._no_keys.shape[3]):
            raise NotImplementedError("the fused layer does not support partial RoPE")
        self.spec = AttentionSpec(inputs["attention_mask"], self._scale)
        result = hidden.new_empty(hidden.shape)
        scratch = hidden.new_empty(rows, self.scratch_width)
        tensors = (result, hidden.contiguous(), cos.contiguous(), sin.contiguous(), scratch)
        self.run(layout, list(map(address, tensors)))
        return result

    def run(self, layout: CpuPagedLayout, addresses: Sequence[int | None]) -> None:
        """Run the layer, given the addresses of its result, input, RoPE tables and scratch."""
        assert self.spec
        layer_cache = layout.next_layer_cache(self._no_keys, self._no_keys)
        library().layer(
            self._weights,
            layout.batch,
            layout.attention_struct(self._heads, layer_cache, self.spec),
            *addresses,
            self._current_pass.rows.data_ptr() if self._current_pass else None,
        )


class _FusedModel:
    """The `forward` of a causal language model whose layers are all fused.

    In small batches, the `forward` of `transformers` spends much of its time on masks and wrappers.
    Only the first call uses it, so that each layer records its mask. Later calls run the layers
    directly.
    """

    def __init__(self, module: Any, layers: Sequence[_FusedLayer]) -> None:
        self._stock_forward, self._layers, self._is_first_pass = module.forward, layers, True
        self._embed, self._rope = module.model.embed_tokens, module.model.rotary_emb
        self._norm, self._head = module.model.norm, module.lm_head
        self._scratch_width = max(layer.scratch_width for layer in layers)

    def __call__(self, **inputs: Any) -> Any:
        if self._is_first_pass:
            output = self._stock_forward(**inputs)
            self._is_first_pass = False
            return output
        hidden = self._embed(inputs["input_ids"])
        cos, sin = self._rope(hidden, inputs["position_ids"])
        scratch = hidden.new_empty(hidden.shape[1], self._scratch_width)
        addresses = list(map(address, (hidden, hidden, cos, sin, scratch)))
        for layer in self._layers:
            layer.run(inputs["burnish_layout"], addresses)
        return CausalLMOutputWithPast(logits=self._head(self._norm(hidden)))
