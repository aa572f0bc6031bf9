"""Reads JSON rows: JSON Lines, an array that an object may wrap, and pandas' layouts.

The standard library parses each row. Only the brackets around the rows are scanned here, so that a
large array is never held whole, and each row has a line number.
"""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np

from burnish.chat.image_files import is_image_object, load_image
from burnish.data.readers import limits
from burnish.data.readers.rows import LiteralFloat, ReaderOptions, Row, Rows
from burnish.errors import UserError, first_line

_SPACE = re.compile(r"\s*")
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_READ_AHEAD = 2**16


def read_json(lines: Iterator[str], name: str, options: ReaderOptions) -> Rows:
    """Read a JSON or JSON Lines file. Its first two lines decide which it is, not its name."""
    head, filled, first_names = list[str](), list[str](), list[str]()
    while len(filled) < 2 and (line := next(lines, "")):
        head.append(line)
        filled += [line] if line.strip() else []
    with suppress(ValueError, RecursionError, AttributeError, IndexError):
        first_names += json.loads(filled[0]).keys()
    if first_names and len(filled) == 2:
        return _line_rows(chain(head, lines), f"{name}, line")
    return _Document(chain(head, lines), name, options).rows(first_names)


def read_objects(objects: Iterable[Any], name: str) -> Rows:
    """Read Python objects as rows.

    Each is converted to JSON and back, so it is validated and fingerprinted like a file's row.
    """
    for number, row in enumerate(objects, start=1):
        try:
            value = json.loads(text := _encode(row))
        except (TypeError, ValueError, RecursionError) as error:
            advice = "A row may hold text, numbers, images, lists and dicts."
            raise UserError(f"{name}, row {number}: {first_line(error)}. {advice}") from None
        yield _checked(value, text, f"{name}, row", number)


def _line_rows(lines: Iterator[str], label: str) -> Rows:
    for number, line in enumerate(lines, start=1):
        if len(line) > limits.MAX_ROW_SIZE:
            raise UserError(f"{label} {number}: {limits.TOO_LARGE}")
        if text := line.strip():
            try:
                value, end = _decode(text)
                if end < len(text) and text[end:] != ",":
                    raise json.JSONDecodeError("More follows the object", text, end)
            except (ValueError, RecursionError) as error:
                raise _invalid(error, f"{label} {number}") from None
            yield _checked(value, text, label, number)


class _Document:
    """Streams a JSON file that does not have one object on each line."""

    def __init__(self, lines: Iterator[str], name: str, options: ReaderOptions) -> None:
        self._lines, self._name, self._label, self._options = lines, name, f"{name}, line", options
        self._text, self._place, self._line = "", 0, 1

    def rows(self, first_names: list[str]) -> Rows:
        """Yield the rows. `first_names` are the first object's keys, if they are already known."""
        try:
            if self._peek() == "{":
                yield from self._first_object(first_names)
            while first := self._peek():
                if first == "[":
                    yield from (self._row() for _ in self._items("]"))
                elif not self._take(","):  # Commas may also separate top-level objects.
                    yield self._row()
        except (ValueError, RecursionError) as error:
            raise _invalid(error, f"{self._label} {self._line}") from None

    def _first_object(self, names: list[str]) -> Rows:
        """Read an object that wraps an array of rows, holds a pandas table, or is itself a row."""
        line, values, wrapper = self._line, dict[str, Any](), None
        origin = f"{self._label} {line}"
        for _ in self._items("}"):
            key, end = self._parse()
            self._advance(end)
            if not isinstance(key, str) or key in values or not self._take(":"):
                raise ValueError("expected a new name and a colon")
            may_be_table = self._peek() in "[{"
            if not self._holds_rows(key, [*names, *values]):
                values[key], end = self._parse(unlimited=may_be_table)
                self._advance(end)
            elif wrapper:
                advice = "Put each in a file of its own."
                raise UserError(f"{origin}: `{wrapper}` and `{key}` both hold rows. {advice}")
            else:
                wrapper = key
                yield from (self._row() for _ in self._items("]"))
        if wrapper:
            if any(map(self._options.is_main_prompt, values)) or self._peek():
                problem = f"`{wrapper}` may be the list of rows, or a column of one row"
                raise UserError(f"{origin}: {problem}. Save only the rows, one on each line.")
        elif not self._peek() and (table := _pandas_rows(values, origin, self._options)):
            for number, row in enumerate(table, start=1):
                yield _checked(row, _encode(row), f"{self._name}, row", number)
        else:
            yield _checked(values, _encode(values), self._label, line)

    def _holds_rows(self, key: str, other_keys: list[str]) -> bool:
        """Return whether the value of `key`, which is parsed next, is the file's array of rows.

        Otherwise it is an ordinary field of the top-level object.
        """
        is_prompt, start = self._options.is_prompt, _ARRAY_OF_OBJECTS.match(self._text, self._place)
        if not start or is_prompt(key) or not any(map(is_prompt, other_keys)):
            return bool(start) and not is_prompt(key)
        item, _ = self._parse(offset=len(start[0]) - 1)
        if any(map(self._options.is_main_prompt, other_keys)):  # A row may hold examples or tests.
            return key == "data" and any(map(self._options.is_main_prompt, item))
        return key == "data" or any(map(is_prompt, item))

    def _items(self, close: str) -> Iterator[None]:
        """Step through the array or object that ends in `close`, pausing before each item."""
        self._place += 1
        while not self._take(close):
            yield
            if not self._take(",") and self._peek() != close:
                raise json.JSONDecodeError("Expecting ',' delimiter", self._text, self._place)

    def _row(self) -> tuple[str, int, Row, int]:
        line, (value, end) = self._line, self._parse()
        return _checked(value, self._advance(end), self._label, line)

    def _parse(self, offset: int = 0, unlimited: bool = False) -> tuple[Any, int]:
        """Parse the JSON value that starts `offset` characters ahead, without consuming it.

        Returns the value and its end index. Unless `unlimited`, this raises `UserError` instead of
        reading further once the value exceeds `limits.MAX_ROW_SIZE`.
        """
        while True:
            try:
                return _decode(self._text, self._place + offset)
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                oversized = len(self._text) - self._place > limits.MAX_ROW_SIZE
                if unfinished and oversized and not unlimited:
                    raise UserError(f"{self._label} {self._line}: {limits.TOO_LARGE}") from None
                if not (unfinished and self._read_more()):
                    self._advance(error.pos)
                    raise

    def _take(self, character: str) -> bool:
        """Step over `character` if it comes next, and return whether it did."""
        if found := self._peek() == character:
            self._place += 1
        return found

    def _peek(self) -> str:
        """Skip spaces, and return the next character, or "" at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._text, self._place).end())  # type: ignore[union-attr]
            if len(self._text) - self._place > _READ_AHEAD or not self._read_more():
                return self._text[self._place : self._place + 1]

    def _advance(self, place: int) -> str:
        passed, self._place = self._text[self._place : place], place
        self._line += passed.count("\n")
        return passed

    def _read_more(self) -> bool:
        """Read more lines, enough to double the unparsed text. Returns False if none is left."""
        pieces, missing = [], max(len(self._text) - self._place, _READ_AHEAD)
        while missing > 0 and (line := next(self._lines, "")):
            pieces.append(line)
            missing -= len(line)
        if pieces:
            self._text, self._place = "".join([self._text[self._place :], *pieces]), 0
        return bool(pieces)


def _pandas_rows(values: Row, origin: str, options: ReaderOptions) -> Iterable[Row] | None:
    """Return the rows if `values` is a table written by pandas' `to_json`, or else None.

    `pandas.read_json` is not used, because it would change the values' types.
    """
    if values.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        limits.check_columns(names := list(map(str, values["columns"])), origin)
        return (dict(zip(names, row, strict=True)) for row in values["data"])
    nested = list(values.values())
    if not nested or not all(isinstance(x, dict) for x in nested):
        return None
    by_index = any(map(options.is_prompt, nested[0])) or all(map(str.isdigit, values))
    if by_index and not any(map(options.is_prompt, values)):  # orient="index"
        return nested
    index = dict.fromkeys(chain(*nested))  # Otherwise try the default, orient="columns".
    aligned = len(nested) > 1 and all(len(column) == len(index) for column in nested)
    if not aligned and not all(map(str.isdigit, index)):
        return None
    return ({name: column.get(label) for name, column in values.items()} for label in index)


def _invalid(error: Exception, origin: str) -> UserError:
    if isinstance(error, RecursionError):
        return UserError(f"{origin}: {limits.TOO_DEEP}")
    cause = first_line(error)
    if isinstance(error, json.JSONDecodeError):
        rest = error.doc[error.pos : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')}: {rest!r}" if rest else "it ends too soon"
    return UserError(f"{origin}: not valid JSON ({cause}). Fix the row, or remove it.")


def _checked(value: Any, text: str, label: str, number: int) -> tuple[str, int, Row, int]:
    """Validate a parsed row, and return it as an item of `Rows`.

    The slow checks of nesting and of surrogates run only if its JSON `text` suggests a problem.
    """
    if not isinstance(value, dict):
        raise UserError(f'{label} {number}: not an object. A row is like {{"prompt": ...}}.')
    if len(text) > 2 * limits.MAX_DEPTH and text.count("{") + text.count("[") > limits.MAX_DEPTH:
        level: list[Any] = [value]
        for _ in range(limits.MAX_DEPTH):
            inner = (x.values() if isinstance(x, dict) else x for x in level)
            level = [x for x in chain.from_iterable(inner) if isinstance(x, dict | list)]
        if level:
            raise UserError(f"{label} {number}: {limits.TOO_DEEP}")
    escapes = "\\u" in text and _ESCAPED_SURROGATE.search(text)
    if escapes and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise UserError(f"{label} {number}: a character is not valid. Remove it.")
    return label, number, value, len(text)


def _object(pairs: list[tuple[str, Any]]) -> Row:
    if len(made := dict(pairs)) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"`{twice}` is given twice")
    return made


def _number(text: str) -> float:
    return number if repr(number := float(text)) == text else LiteralFloat(text)


def _to_plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):  # As text, a float32's 0.1 stays 0.1.
        return float(str(value)) if isinstance(value, np.floating) else value.tolist()
    if isinstance(value, date | time | timedelta | Decimal | PurePath):
        return str(value)
    if isinstance(value, bytes) or is_image_object(value):
        try:
            return f"data:;base64,{base64.b64encode(load_image(value, None).data).decode()}"
        except ValueError as error:
            raise TypeError(f"a value of type `{type(value).__name__}` {error}") from None
    raise TypeError(f"cannot read a value of type `{type(value).__name__}`")


def _encode(row: Any) -> str:
    """Format a row as JSON. Non-ASCII characters stay unescaped, except for lone surrogates."""
    text = json.dumps(row, ensure_ascii=False, default=_to_plain)
    return text.encode(errors="backslashreplace").decode()


_decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number).raw_decode
