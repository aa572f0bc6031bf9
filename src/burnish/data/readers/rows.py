"""The row types that all readers yield, and the size limits that they all enforce."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from burnish.errors import UserError

LARGEST_ROW = 2**24
"""In characters, or in bytes where a file is not text."""
DEEPEST = 64
MAX_COLUMNS = 1000
"""Over all the rows of a source, since each row gets every column that any has."""

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row, int]]
"""Each row, after the number by which a message can point to it and before its rough size."""


class FileRows(NamedTuple):
    """One file of a source."""

    label: str
    """Comes before a row's number, as in `train.jsonl, line`."""
    rows: Rows


class Hints(NamedTuple):
    encoding: str | None
    is_prompt: Callable[[str], bool]
    """Whether a column of that name could be the prompt's. It tells a header from a title."""
    is_answer: Callable[[str], bool]


class Typed(float):
    """A number that prints as it was typed: `2.50`, or with more digits than a float holds."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Typed, (self.text,)


def too_large(origin: str) -> UserError:
    return UserError(
        f"{origin}: the row is over the limit of {LARGEST_ROW // 2**20} MiB. Look for a quote or "
        "bracket that does not close, or keep large values in files of their own."
    )


def too_wide(origin: str) -> UserError:
    return UserError(
        f"{origin}: there are over {MAX_COLUMNS} columns. Give all rows the same names, or put "
        "what varies inside one column."
    )


def too_deep(origin: str) -> UserError:
    return UserError(f"{origin}: values are nested over {DEEPEST} deep. Flatten them.")
