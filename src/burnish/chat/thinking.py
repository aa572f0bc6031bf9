"""Separates a reasoning model's `<think>` block from the answer that follows it."""

OPEN, CLOSE = "<think>", "</think>"


def whole_reply(response: str, prompt_text: str) -> str:
    """Return `response`, with `<think>` prepended if the chat template opened the block."""
    return OPEN + response if prompt_text.rstrip().endswith(OPEN) else response


def after_thinking(response: str, prompt_text: str = "") -> str | None:
    """Return the text after the think block, or None if the block is never closed."""
    text = whole_reply(response, prompt_text).rpartition(CLOSE)[2]
    return None if OPEN in text else text
