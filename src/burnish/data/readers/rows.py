"""The types that all readers share."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Row = dict[str, Any]
Rows = Iterator[tuple[str, int, Row, int]]
"""For each row: a label such as "a.csv, line", its number, the row, and its rough size in bytes."""


class ReaderOptions(NamedTuple):
    """A reader's settings: the text encoding, and predicates that recognize column names."""

    encoding: str | None
    is_prompt: Callable[[str], bool]
    is_answer: Callable[[str], bool]
    is_main_prompt: Callable[[str], bool]
    """Like `is_prompt`, but false for names that metadata often has too, such as `instruction`."""
    sheet: str = ""
    find_header: Callable[[list[str], str, "ReaderOptions"], tuple[int, str] | None] | None = None
    """A function to use instead of the default search for a CSV file's header. It is set when a run
    that an earlier version of Burnish started is resumed."""


class LiteralFloat(float):
    """A float that prints as its source text, keeping trailing zeros (`2.50`) and all digits."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text
