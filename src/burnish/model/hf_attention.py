"""Registers our attention with `transformers`, and sets which implementation a model uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import causal_mask_function

from burnish.model.attention import AttentionLayout, AttentionMaskRule, AttentionSpec
from burnish.model.hf_layers import text_model

OUR_ATTENTION = "burnish"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: AttentionMaskRule,
    *,
    burnish_layout: AttentionLayout,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The attention function that we register with `transformers`. It calls `burnish_layout`.

    The layout is an argument, because a global would be stale when a layer is recomputed.
    """
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = AttentionSpec(attention_mask, scale, softcap, s_aux)
    # Under autocast, RoPE leaves queries and keys in float32 and values in bfloat16.
    query, key = query.to(value.dtype), key.to(value.dtype)
    out = burnish_layout.attend(query, key, value, layer)
    return out.transpose(1, 2).contiguous(), None


def _mask(*, mask_function: Any, **_: Any) -> AttentionMaskRule:
    """Wrap the model's mask function in an `AttentionMaskRule`, which `_attention` receives.

    This is the mask builder that we register with `transformers`. The `sliding_window` argument of
    an attention call is not used instead, because some layers leave it out.
    """

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        first = queries.new_zeros(1)
        return mask_function(first, first, queries, keys)

    return AttentionMaskRule(sees, causal=mask_function is causal_mask_function)


AttentionInterface.register(OUR_ATTENTION, _attention)
AttentionMaskInterface.register(OUR_ATTENTION, _mask)


def packed_inputs(
    tokens: Tensor, positions: Tensor, layout: AttentionLayout, is_hybrid: bool = False
) -> dict[str, Any]:
    """Return the model's keyword arguments for one packed row of tokens."""
    mask = torch.ones_like(tokens, dtype=torch.bool)
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # Without a mask, `transformers` would infer sequence boundaries from the positions. A
        # hybrid model gets a 1-D mask, because it would search a 2-D one for padding, which
        # synchronizes with the GPU.
        "attention_mask": mask if is_hybrid else mask[None],
        "use_cache": False,
        "burnish_layout": layout,
    }


def set_attention(module: PreTrainedModel, name: str) -> None:
    """Set the attention implementation, or raise `NotImplementedError` if the model's is fixed."""
    if not module._can_set_attn_implementation():
        raise NotImplementedError("it does not use the attention interface")
    module.set_attn_implementation(name)


def has_softcap(module: PreTrainedModel) -> bool:
    return bool(getattr(module.config.get_text_config(), "attn_logit_softcapping", None))


def can_use_sdpa(module: PreTrainedModel) -> bool:
    """Return whether the model can switch to SDPA from the eager attention that it is loaded with.

    A model with a softcap cannot, because SDPA would ignore it.
    """
    can_switch = module._supports_sdpa and module._can_set_attn_implementation()
    return can_switch and not has_softcap(module)


def use_stock_attention(module: PreTrainedModel) -> None:
    """Select SDPA attention if the model can use it, and otherwise eager attention."""
    if module._can_set_attn_implementation():
        set_attention(module, "sdpa" if can_use_sdpa(module) else "eager")


@contextmanager
def stock_text_attention(module: PreTrainedModel) -> Iterator[None]:
    """Temporarily give the text model eager attention, which is the reference, in place of ours."""
    set_attention(text_model(module), "eager")
    try:
        yield
    finally:
        set_attention(text_model(module), OUR_ATTENTION)
