"""Rows from a file, each with the place where a message can point to it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.errors import UserError, first_line


class Row(NamedTuple):
    values: dict[str, Any]
    origin: str


def read_rows(path: Path, key: str) -> list[Row]:
    """`key` is the setting that named the file."""
    if not path.is_file():
        what = "a folder, not a file" if path.is_dir() else "no file"
        raise UserError(f"`{key}`: there is {what} at {path.absolute()}.")
    readers = {".jsonl": _read_jsonl, ".ndjson": _read_jsonl, ".parquet": _read_parquet}
    if path.suffix.lower() not in readers:
        raise UserError(f"`{key}`: cannot read {path}. Give a .jsonl or .parquet file.")
    try:
        rows = list(readers[path.suffix.lower()](path))
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"`{key}`: cannot read {path}: {first_line(error)}") from None
    if not rows:
        raise UserError(f"`{key}`: {path} has no rows.")
    return rows


def _read_jsonl(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    yield _parse_line(line, f"{path}, line {number}")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not valid {encoding} text. Save it as UTF-8.") from None


def _parse_line(line: str, origin: str) -> Row:
    try:
        line.encode()
        values = json.loads(line)
        if "\\ud" in line or "\\uD" in line:  # half of an escaped pair is no character either
            json.dumps(values, ensure_ascii=False).encode()
    except UnicodeError:
        raise UserError(f"{origin}: a character is not valid. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg}, column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else first_line(error)
        )
        raise UserError(
            f"{origin}: not valid JSON ({cause}). Put one object on each line."
        ) from None
    if not isinstance(values, dict):
        raise UserError(f'{origin}: not an object. Put one on each line, as {{"prompt": ...}}.')
    return Row(values, origin)


def _read_parquet(path: Path) -> Iterator[Row]:
    with pq.ParquetFile(path) as file:
        for number, values in enumerate(file.read().to_pylist(), start=1):
            yield Row(values, f"{path}, row {number}")
