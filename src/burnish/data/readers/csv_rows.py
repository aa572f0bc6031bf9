"""Reads CSV and TSV files, as spreadsheets save them. Every cell stays a string."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from burnish.data.readers.rows import LARGEST_ROW, MAX_COLUMNS, Hints, Rows, too_large, too_wide
from burnish.errors import UserError

log = logging.getLogger(__name__)

_HEAD_LINES = 50
"""How far down the header may be."""
_LONGEST_HEADER = 2**16
_DECIMAL_COMMA = re.compile(r"-?[\d. ]*\d,\d+")
_QUOTING = 'Put a cell in quotes if it holds {!r}, a quote or a line break, and write " as "".'


class _Header(NamedTuple):
    line: int
    """From 0."""
    delimiter: str
    cells: list[str]


def read_csv(lines: Iterator[str], name: str, hints: Hints, usual: str) -> Rows:
    """`usual` is the delimiter that the file's name suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    lines = _bounded(lines, name)
    head = _read_head(lines)
    header = _find_header(head, hints, usual)
    if header is None:
        return
    if header.line and "".join(head[: header.line]).strip():
        log.info("%s: the header is on line %d.", name, header.line + 1)
    names = _names(header.cells, f"{name}, line {header.line + 1}")
    needed = max(
        (n for n, c in enumerate(names, 1) if hints.is_prompt(c) or hints.is_answer(c)), default=0
    )
    spaced = len(header.cells) > 1 and all(cell[:1] == " " for cell in header.cells[1:])
    padded = spaced and any(cell[-1:] == " " for cell in header.cells)
    if len(names) > MAX_COLUMNS or len(head[header.line].rstrip(" \n,;\t|")) > _LONGEST_HEADER:
        raise too_wide(name)
    number, size = header.line + 2, 0

    def rest() -> Iterator[str]:
        """Yield the lines below the header. Quotes may join any number of them into one row."""
        nonlocal size
        for text in chain(head[header.line + 1 :], lines):
            if (size := size + len(text)) > LARGEST_ROW:
                raise too_large(f"{name}, line {number}")
            yield text

    reader = csv.reader(rest(), delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    quoting = _QUOTING.format(header.delimiter)
    plain_header = [cell.strip().lower() for cell in header.cells]
    last: list[str] = []
    # Where cells end in semicolons, a comma is usually a decimal point.
    watched = [n for n in range(needed) if hints.is_answer(names[n]) and header.delimiter == ";"]
    try:
        for cells in reader:
            line, number = number, header.line + 2 + reader.line_num
            whole, size = "".join(cells), 0
            if not whole.strip():
                continue
            if cells[0].strip().lower() == plain_header[0] and _repeats(cells, plain_header):
                continue
            if len(cells) < needed or "".join(cells[len(names) :]).strip():
                raise UserError(
                    f"{name}, line {line} has {len(cells)} cells, and the header has "
                    f"{len(names)}. {quoting}"
                )
            if watched and _DECIMAL_COMMA.fullmatch(answer := cells[watched[0]]):
                log.warning(
                    "%s, line %d: the answer %s stays as typed. If its comma is a decimal point, "
                    "write a point.",
                    name,
                    line,
                    answer,
                )
                watched.clear()
            if number > line + 1 and header.delimiter == "\t" and re.search(r"\t.*\n.*\t", whole):
                log.warning("%s, line %d: a quote joins several lines into one row.", name, line)
            last = cells
            values = map(str.rstrip, cells) if padded else cells
            row = {column: cell or None for column, cell in zip(names, values, strict=False)}
            yield line, row, len(whole)
    except csv.Error as error:
        cause = "does not close" if "end of data" in str(error) else "is followed by more text"
        raise UserError(f"{name}, line {number}: a quoted cell {cause}. {quoting}") from None
    if last and last[0].strip(" :").lower() in ("total", "totals", "grand total"):
        log.warning("%s ends in a row of totals, which is read as a task. Remove it.", name)


def _bounded(lines: Iterator[str], name: str) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if len(line) > LARGEST_ROW:
            raise too_large(f"{name}, line {number}")
        if "\0" in line:
            raise UserError(f"{name}, line {number} is not text. Save the file as UTF-8 CSV.")
        yield line


def _read_head(lines: Iterator[str]) -> list[str]:
    """Read the lines among which the header may be. One too long to be a title is the last."""
    head = []
    for line in islice(lines, _HEAD_LINES):
        head.append(line)
        if len(line) > _LONGEST_HEADER:
            break
    return head


def _find_header(head: Sequence[str], hints: Hints, usual: str) -> _Header | None:
    """The first line that names a prompt's column, and is not below a row. Else the first line."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
    delimiters = declared[1] if declared else dict.fromkeys(usual + ",;\t|")
    options = [
        _Header(number, delimiter, cells)
        for number, line in enumerate(head)
        for delimiter in delimiters
        if line.strip(' \n",;\t|') and not (declared and number == 0)
        for cells in csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter)
    ]

    def width(header: _Header) -> int:
        return sum(bool(cell.strip()) for cell in header.cells)

    def is_believable(header: _Header) -> bool:
        above = [o for o in options if o.line < header.line and o.delimiter == header.delimiter]
        both = any(map(hints.is_answer, header.cells))
        titles = all(width(o) < max(width(header), 2) or o.cells[0][:1] == "#" for o in above)
        return any(map(hints.is_prompt, header.cells)) and (both or titles)

    named = list(filter(is_believable, options))
    if named:  # a title may be the one word "Problem"
        answered = [header for header in named if any(map(hints.is_answer, header.cells))]
        return min(answered or named, key=lambda header: (header.line, -width(header)))
    return min(options, key=lambda h: (width(h) < 2, h.line, -width(h)), default=None)


def _names(cells: Sequence[str], origin: str) -> list[str]:
    names = [cell.strip().strip('"').strip() for cell in cells]
    while not names[-1]:
        names.pop()
    names = [name or f"column_{number}" for number, name in enumerate(names, start=1)]
    seen: set[str] = set()
    for name in names:
        if name.lower() in seen:
            raise UserError(f"{origin}: two columns are called `{name}`. Rename one.")
        seen.add(name.lower())
    return names


def _repeats(cells: Sequence[str], plain_header: list[str]) -> bool:
    """Files that were joined have the header again."""
    return [cell.strip().lower() for cell in cells] == plain_header
