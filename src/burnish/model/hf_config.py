"""Reads a `transformers` config: the context length, and features that prevent sequence packing."""

from typing import Any

from transformers import PreTrainedModel


def context_length(architecture: Any) -> int | None:
    """Return the model's context length, including RoPE scaling, or None if it has no limit."""
    stated = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    if not stated:
        return None
    scaled = (
        (rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)
        for rope in _ropes(architecture)
        if rope["rope_type"] in ("dynamic", "yarn")
    )
    return int(max([stated, *scaled]))


def rope_switch_length(module: PreTrainedModel) -> int | None:
    """Return the length above which RoPE's frequencies depend on the input's length, or None.

    Only dynamic RoPE and LongRoPE have such a length.
    """
    stated = getattr(module.config.get_text_config(), "max_position_embeddings", 0)
    lengths = [
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else stated
        for rope in _ropes(module.config)
        if rope["rope_type"] in ("dynamic", "longrope")
    ]
    return min(lengths, default=None)


def scales_by_row_index(module: PreTrainedModel) -> bool:
    """Return whether the model scales queries by their index in the input, as Llama 4 can.

    Packing would change that index, and only long rows would reveal the error.
    """
    return bool(getattr(module.config.get_text_config(), "attn_temperature_tuning", False))


def compresses_keys(module: PreTrainedModel) -> bool:
    """Return whether attention pools runs of tokens into one key, as DeepSeek-V4's does.

    In a packed row, those runs would cross from one sequence into the next.
    """
    kinds = getattr(module.config.get_text_config(), "layer_types", None) or ()
    return any("compressed" in kind for kind in kinds)


def _ropes(architecture: Any) -> list[dict[str, Any]]:
    """Return the RoPE parameters: one set, or one for each layer type."""
    found = getattr(architecture.get_text_config(), "rope_parameters", None) or {}
    return [r for r in (found, *found.values()) if isinstance(r, dict) and "rope_type" in r]
