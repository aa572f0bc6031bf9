"""How models mark their reasoning, and how to separate a `<think>` block from the answer."""

import re
from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"


class ReasoningFormat(NamedTuple):
    """The text that a model writes before and after its reasoning."""

    open: str
    close: str
    headers: str | None = None
    """A regular expression for the other markers within a reply, such as gpt-oss's channel names.
    They are left out of the answer."""
    open_pattern: str | None = None
    """A regular expression for `open`, if the model may vary it."""

    @property
    def is_think(self) -> bool:
        return CLOSE in self.close

    def wrap(self, reasoning: str) -> str:
        return f"{self.open}{reasoning}{self.close}"

    def is_open(self, prompt_text: str) -> bool:
        """Whether the chat template has already opened the reasoning at the end of the prompt."""
        return prompt_text.rstrip().endswith(self.open.strip())

    def without_trailing_block(self, prompt_text: str) -> str:
        """Remove the open or empty reasoning block that a template put at the end of a prompt."""
        start, end = re.escape(self.open.strip()), re.escape(self.close.strip())
        return re.sub(rf"(?:{start}\s*(?:{end}\s*)?|{CLOSE}\s*)\Z", "", prompt_text)

    def without_leading_block(self, reply: str) -> str:
        """Remove the empty reasoning block that a template put at the start of a reply."""
        start, end = re.escape(self.open.strip()), re.escape(self.close.strip())
        return re.sub(rf"\A\s*(?:{start})?\s*{end}\s*", "", reply)


THINK = ReasoningFormat(f"{OPEN}\n", f"\n{CLOSE}\n\n")
REASONING_FORMATS = {
    "<|channel|>": ReasoningFormat(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        r"<\|channel\|>[^<]*(?:<\|constrain\|>[^<]*)?(?:<\|message\|>)?|<\|start\|>\w*|<\|end\|>",
        r"<\|channel\|>analysis[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>",
    ),
    "<|channel>": ReasoningFormat(  # Gemma 4
        "<|channel>thought\n", "\n<channel|>", r"<\|channel>\w*"
    ),
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
}
"""The formats other than `<think>`, each keyed by a token that identifies its chat template."""


def whole_reply(response: str, prompt_text: str) -> str:
    """Return `response`, with `<think>` prepended if the chat template opened the block."""
    return OPEN + response if THINK.is_open(prompt_text) else response


def after_thinking(response: str, prompt_text: str = "") -> str | None:
    """Return the text after the think block, or None if the block is never closed."""
    text = whole_reply(response, prompt_text).rpartition(CLOSE)[2]
    return None if OPEN in text else text
