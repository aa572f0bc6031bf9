"""What the built-in rewards have in common."""

import re
from typing import ClassVar

from burnish.plugins.options import Builtin
from burnish.types import Task

_FENCE = re.compile(r"(?<!`)`{3,}+ ?([\w+-]*+)[ \t]*+(?:\r?\n|$)")


class BuiltinReward(Builtin):
    """The base class of built-in rewards. Its pydantic fields are the reward's options.

    `__call__` is treated like a user's reward function: it gets the arguments that it names.
    """

    in_process: ClassVar[bool] = False
    """Whether it must run in the training process, because it is too large to copy to each
    worker."""

    def check(self, task: Task) -> None:
        """Raise `ValueError` at start-up if tasks like this one cannot be graded."""


def fenced_blocks(text: str) -> list[tuple[str, str]]:
    """Return (language, content) for each closed Markdown code block in `text`."""
    fences = list(_FENCE.finditer(text))
    pairs = zip(fences[::2], fences[1::2], strict=False)
    return [(start[1].lower(), text[start.end() : end.start()]) for start, end in pairs]
