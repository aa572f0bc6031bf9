"""The insides of the families whose decoder layer is Llama's, for a kernel that fuses one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model import hf_internals
from burnish.model.attention import AttentionLayout, AttentionMaskRule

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
