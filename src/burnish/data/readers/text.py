"""Decodes a text file into lines, detecting its encoding if none is given."""

import codecs
import io
import json
import logging
import re
from collections.abc import Iterator
from functools import partial

from burnish.data.readers.rows import LARGEST_ROW
from burnish.errors import UserError

log = logging.getLogger(__name__)

_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_UTF8 = re.compile("[^\x00-\x7f\udc80-\udcff]")
_NOT_LATIN = re.compile("[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}|[\udc81\udc8d\udc8f\udc90\udc9d]")
_REMEDY = "Save the file as UTF-8, or name its encoding in `data.encoding`."


def read_lines(file: io.BufferedReader, name: str, encoding: str | None) -> Iterator[str]:
    """With every kind of line ending as a newline. A line over `LARGEST_ROW` comes in pieces."""
    found = json.detect_encoding(file.peek(4)[:4])
    try:
        chosen = codecs.lookup(encoding or found).name
        guessing = encoding is None and chosen == "utf-8"
        text = io.TextIOWrapper(file, chosen, "surrogateescape")
    except LookupError:
        raise UserError(f"`data.encoding`: there is no text encoding `{encoding}`.") from None
    seen: dict[bool, int] = {}
    """The first line in UTF-8, under True, and the first that is not."""
    number = 1
    try:
        for line in iter(partial(text.readline, LARGEST_ROW + 1), ""):
            if not line.isascii():
                line = line.removeprefix("\ufeff")  # files that were joined have several
                if guessing:
                    line = _western(line, name, number, seen)
                elif _NOT_UTF8.search(line):
                    raise UserError(f"{name}, line {number}: not valid {chosen}. {_REMEDY}")
            yield line
            number += line[-1:] == "\n"
    except UnicodeError:
        raise UserError(f"{name} is not valid {chosen} text. {_REMEDY}") from None


def _western(line: str, name: str, number: int, seen: dict[bool, int]) -> str:
    """A file with no UTF-8 in it, and only scattered high bytes, is taken for Windows-1252."""
    if not _NOT_UTF8.search(line):
        if not line.isascii():
            seen.setdefault(True, number)
    elif _UTF8.search(line) or _NOT_LATIN.search(line):
        raise UserError(f"{name}, line {number}: not valid UTF-8. {_REMEDY}")
    else:
        if not seen:
            log.warning("%s is not UTF-8 (line %d), so it is read as Windows-1252.", name, number)
        seen.setdefault(False, number)
        line = line.encode(errors="surrogateescape").decode("cp1252")
    if len(seen) == 2:
        raise UserError(
            f"{name}, line {seen[False]}: not valid UTF-8, though line {seen[True]} is. Save the "
            "file as UTF-8."
        )
    return line
