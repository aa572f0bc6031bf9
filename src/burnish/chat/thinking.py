"""Reasoning models think aloud first. Only what follows that is their answer."""

OPEN, CLOSE = "<think>", "</think>"


def whole_reply(response: str, prompt_text: str) -> str:
    """`response`, with the start of its think block if the chat template wrote that."""
    return OPEN + response if prompt_text.rstrip().endswith(OPEN) else response


def after_thinking(response: str, prompt_text: str = "") -> str | None:
    """None if a think block is still open."""
    text = whole_reply(response, prompt_text).rpartition(CLOSE)[2]
    return None if OPEN in text else text
