"""The types that all readers share."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Row = dict[str, Any]
Rows = Iterator[tuple[str, int, Row, int]]
"""For each row: a label such as "a.csv, line", its number, the row, and its rough size in bytes."""


class ReaderOptions(NamedTuple):
    """What a reader needs from the config: the text encoding, and tests of a column's name."""

    encoding: str | None
    is_prompt: Callable[[str], bool]
    is_answer: Callable[[str], bool]
    is_main_prompt: Callable[[str], bool]
    """Like `is_prompt`, but false for names that metadata often has too, such as `instruction`."""
    sheet: str = ""
    find_header: Callable[[list[str], str, "ReaderOptions"], tuple[int, str] | None] | None = None
    """Replaces the search for a CSV header, for a run that an earlier version started."""


class LiteralFloat(float):
    """A number that prints as it was typed: `2.50`, or with more digits than a float holds."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text
