"""Reads JSON rows: JSON Lines, concatenated objects, or an array that an object may wrap."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from burnish.data.readers.rows import (
    DEEPEST,
    LARGEST_ROW,
    MAX_COLUMNS,
    Hints,
    Row,
    Rows,
    Typed,
    too_deep,
    too_large,
    too_wide,
)
from burnish.errors import UserError, first_line

_SPACE = re.compile(r"\s*")
_HALF_A_PAIR = re.compile(r"\\u[dD][89a-fA-F]")
_READ_AHEAD = 2**16


def _object(pairs: list[tuple[str, Any]]) -> Row:
    made = dict(pairs)
    if len(made) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(name for name, old in zip(names, [*made, None], strict=False) if name != old)
        raise ValueError(f"`{twice}` is given twice")
    return made


def _number(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else Typed(text)


_decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number).raw_decode


def read_json(lines: Iterator[str], name: str, hints: Hints) -> Rows:
    """The layout is found from the content, whatever the file is called."""
    head = _up_to_text(lines)
    try:
        first = json.loads(head[-1]) if head else None
    except (ValueError, RecursionError):
        first = None
    by_line = isinstance(first, dict) and (
        any(map(hints.is_prompt, first)) or not any(map(_holds_rows, first.values()))
    )
    if not by_line and isinstance(first, dict):  # a wrapper has no line after it
        more = _up_to_text(lines)
        head += more
        by_line = bool("".join(more).strip())
    every = chain(head, lines)
    return _by_line(every, name) if by_line else _Document(every, name, hints).rows()


def _up_to_text(lines: Iterator[str]) -> list[str]:
    """The next line that is not blank, and those before it."""
    taken = []
    for line in lines:
        taken.append(line)
        if line.strip():
            break
    return taken


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _by_line(lines: Iterator[str], name: str) -> Rows:
    for number, line in enumerate(lines, start=1):
        if len(line) > LARGEST_ROW:
            raise too_large(f"{name}, line {number}")
        if text := line.strip():
            try:
                value, end = _decode(text)
                if end < len(text) and text[end:] != ",":
                    raise json.JSONDecodeError("More follows the object", text, end)
            except (ValueError, RecursionError) as error:
                raise _invalid(error, f"{name}, line {number}") from None
            yield number, _checked(value, text, name, number), len(text)


class _Document:
    """Holds little more than one row's text at a time."""

    def __init__(self, lines: Iterator[str], name: str, hints: Hints) -> None:
        self._lines, self._name, self._hints = lines, name, hints
        self._text, self._place, self._line = "", 0, 1

    def rows(self) -> Rows:
        if self._next() == "{":
            yield from self._first_object()
        while self._next():
            yield from self._array() if self._next() == "[" else [self._row()]

    def _first_object(self) -> Rows:
        """It is a row, unless it holds a list of objects and no prompt."""
        line, values, wrapped = self._line, dict[str, Any](), ""
        size = 0
        for _ in self._items("{", "}"):
            key, _text = self._value()
            if not isinstance(key, str) or key in values:
                raise self._wrong("a name in quotes, given once")
            self._take(":")
            is_row = any(map(self._hints.is_prompt, (*values, key)))
            self._next()
            self._fill(_READ_AHEAD)
            if not is_row and re.compile(r"\[\s*\{").match(self._text, self._place):
                if wrapped:
                    raise UserError(
                        f"{self._origin}: `{wrapped}` and `{key}` both hold rows. Put each in a "
                        "file of its own."
                    )
                wrapped = key
                yield from self._array()
            else:
                values[key], text = self._value()
                if (size := size + len(key) + len(text)) > LARGEST_ROW:
                    raise too_large(f"{self._name}, line {line}")
                if len(values) > MAX_COLUMNS:
                    raise too_wide(f"{self._name}, line {line}")
        if wrapped and (any(map(self._hints.is_prompt, values)) or self._next()):
            raise UserError(
                f"{self._name}, line {line}: `{wrapped}` may be the rows, or part of one. Put one "
                "object on each line."
            )
        if not wrapped:
            yield line, _checked(values, json.dumps(values), self._name, line), size

    def _array(self) -> Rows:
        for _ in self._items("[", "]"):
            yield self._row()

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self._next() != closing:
            yield
            if self._next() != closing:
                self._take(",")
        self._take(closing)

    def _row(self) -> tuple[int, Row, int]:
        self._next()
        line = self._line
        value, text = self._value()
        return line, _checked(value, text, self._name, line), len(text)

    def _value(self) -> tuple[Any, str]:
        self._next()
        wanted = _READ_AHEAD
        while True:
            ended = not self._fill(wanted)
            try:
                value, end = _decode(self._text, self._place)
                break
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                if ended or not unfinished:
                    self._advance(error.pos)
                    raise _invalid(error, self._origin) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(error, self._origin) from None
            if (wanted := 2 * (len(self._text) - self._place)) > 2 * LARGEST_ROW:
                raise too_large(self._origin)
        if end - self._place > LARGEST_ROW:
            raise too_large(self._origin)
        text = self._text[self._place : end]
        self._advance(end)
        return value, text

    def _next(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._place).end())  # type: ignore[union-attr]
            if self._place < len(self._text) or not self._fill(1):
                return self._text[self._place : self._place + 1]

    def _take(self, character: str) -> None:
        if self._next() != character:
            raise self._wrong(f"`{character}`")
        self._place += 1

    def _advance(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _fill(self, wanted: int) -> bool:
        """Whether there is that much text to come."""
        if (held := len(self._text) - self._place) >= wanted:
            return True
        pieces = [self._text[self._place :]]
        for line in self._lines:
            pieces.append(line)
            if (held := held + len(line)) >= wanted + _READ_AHEAD:
                break
        if len(pieces) > 1:
            self._text, self._place = "".join(pieces), 0
        return held >= wanted

    @property
    def _origin(self) -> str:
        return f"{self._name}, line {self._line}"

    def _wrong(self, expected: str) -> UserError:
        found = "here" if self._next() else "before the file ends"
        return UserError(f"{self._origin}: not valid JSON (there should be {expected} {found}).")


def _invalid(error: Exception, origin: str) -> UserError:
    if isinstance(error, RecursionError):
        return too_deep(origin)
    cause = first_line(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')}: {error.doc[error.pos : error.pos + 20]!r}"
    return UserError(f"{origin}: not valid JSON ({cause}). Mend the row, or remove it.")


def _checked(value: Any, text: str, name: str, line: int) -> Row:
    """`text` is what `value` was read from. It shows at once that most rows need no more look."""
    if not isinstance(value, dict):
        raise UserError(f'{name}, line {line}: not an object. A row is like {{"prompt": ...}}.')
    if len(text) > 2 * DEEPEST and text.count("{") + text.count("[") > DEEPEST:
        level: list[Any] = [value]
        for _ in range(DEEPEST):
            inner = (x.values() if isinstance(x, dict) else x for x in level)
            level = [x for x in chain.from_iterable(inner) if isinstance(x, dict | list)]
        if level:
            raise too_deep(f"{name}, line {line}")
    if "\\u" in text and _HALF_A_PAIR.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeError:
            raise UserError(f"{name}, line {line}: a character is not valid. Remove it.") from None
    return value
