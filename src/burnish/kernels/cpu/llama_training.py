"""Fused training for Llama-style models: their norms, RoPE and activation run in C.

Only the `forward` of a layer's parts is replaced, and these still call the layer's own projections.
So LoRA, the activation cache and the hooks of tensor parallelism work as they do on a stock layer.
"""

from functools import partial
from typing import Any

from torch import Tensor

from burnish.kernels.cpu.elementwise import rms_norm, rope, swiglu
from burnish.kernels.cpu.llama import is_stock_llama_layer
from burnish.model import hf_layers
from burnish.model.attention import AttentionSpec


def fused_parts(layer: Any) -> hf_layers.Forwards:
    """Return a `forward` for the attention, the MLP and each norm of a Llama-style layer."""
    if not is_stock_llama_layer(layer):
        return {}
    attention = layer.self_attn
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
    forwards: hf_layers.Forwards = {norm: partial(_norm, norm) for norm in norms}
    return forwards | {attention: partial(_attend, attention), layer.mlp: partial(_mlp, layer.mlp)}


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _mlp(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _attend(
    attention: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **inputs: Any
) -> tuple[Tensor, None]:
    query, key, value = (
        projection(hidden_states).unflatten(-1, (-1, attention.head_dim))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = rope(query, *position_embeddings), rope(key, *position_embeddings)
    spec = AttentionSpec(inputs["attention_mask"], attention.scaling)
    out = inputs["burnish_layout"].attend(*(x.transpose(1, 2) for x in (query, key, value)), spec)
    return attention.o_proj(out.transpose(1, 2).flatten(2)), None
