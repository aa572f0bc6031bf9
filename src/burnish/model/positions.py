"""What a model's config says of positions: how many it has, and what depends on their number."""

from typing import Any

from transformers import PreTrainedModel


def context_length(architecture: Any) -> int | None:
    """The longest sequence that the model is made for, if it has a limit."""
    stated = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    if not stated:
        return None
    stretched = (
        (rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)
        for rope in _ropes(architecture)
        if rope["rope_type"] in ("dynamic", "yarn")
    )
    return int(max([stated, *stretched]))


def rope_switch_length(module: PreTrainedModel) -> int | None:
    """The length past which RoPE's frequencies depend on how long the whole input is."""
    stated = getattr(module.config.get_text_config(), "max_position_embeddings", 0)
    lengths = [
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else stated
        for rope in _ropes(module.config)
        if rope["rope_type"] in ("dynamic", "longrope")
    ]
    return min(lengths, default=None)


def scales_by_row_index(module: PreTrainedModel) -> bool:
    """Whether queries are scaled by their place in the row, which only long rows would show."""
    return bool(getattr(module.config.get_text_config(), "attn_temperature_tuning", False))


def _ropes(architecture: Any) -> list[dict[str, Any]]:
    """RoPE's parameters: one set, or one for each kind of layer."""
    found = getattr(architecture.get_text_config(), "rope_parameters", None) or {}
    return [r for r in (found, *found.values()) if isinstance(r, dict) and "rope_type" in r]
