"""What the built-in rewards have in common."""

import re
from typing import ClassVar

from burnish.plugins.options import Builtin
from burnish.types import Task

_FENCE = re.compile(r"(?<!`)`{3,}+ ?([\w+-]*+)[ \t]*+(?:\r?\n|$)")


class BuiltinReward(Builtin):
    """It is called like any other reward, and takes what it names."""

    in_process: ClassVar[bool] = False
    """Whether it holds too much for each worker to have a copy."""

    def check(self, task: Task) -> None:
        """Raise `ValueError` if tasks like this one cannot be judged."""


def fenced_blocks(text: str) -> list[tuple[str, str]]:
    """The language and the content of each Markdown code block that closes."""
    fences = list(_FENCE.finditer(text))
    pairs = zip(fences[::2], fences[1::2], strict=False)
    return [(start[1].lower(), text[start.end() : end.start()]) for start, end in pairs]
