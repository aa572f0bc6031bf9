"""Moved to `attention.py`."""

from burnish.model.attention import AttentionLayout, AttentionSpec

__all__ = ["AttentionLayout", "AttentionSpec"]
