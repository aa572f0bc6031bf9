"""Limits on the size of rows and of decompressed files, and unpacking within those limits."""

import gzip
import io
import lzma
import shutil
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from tempfile import TemporaryFile
from typing import Any

import pyarrow as pa

from burnish.errors import UserError

MAX_ROW_SIZE = 2**24  # In characters, or in bytes where a file is not text.
MAX_DEPTH = 64
MAX_COLUMNS = 1000  # Over all the rows of a source, since each row gets every column that any has.
BASE_LIMIT_BYTES, MAX_RATIO = 2**27, 500
"""A source may expand to `BASE_LIMIT_BYTES`, plus `MAX_RATIO` times the size of its files."""
PARQUET_BASE_LIMIT_BYTES = 2**29
"""The value of `BASE_LIMIT_BYTES` for Parquet files. It is higher because Parquet stores a constant
column in almost no space. Other formats keep the lower limit, because a compressed stream has to be
read up to the limit before it can be refused."""
ROW_BYTES, VALUE_BYTES = 100, 8
"""The bytes charged to a `SizeBudget` per row and per value, since even empty ones use memory."""

TOO_LARGE = (
    f"the row is over the limit of {MAX_ROW_SIZE // 2**20} MiB. Look for a quote or bracket that "
    "does not close, or keep large values in files of their own."
)
TOO_WIDE = (
    f"there are over {MAX_COLUMNS} columns. Give all rows the same names, or put what varies "
    "inside one column."
)
TOO_DEEP = f"values are nested over {MAX_DEPTH} deep. Flatten them."

PARQUET, ZIP, ARROW_FILE, ARROW_STREAM = b"PAR1", b"PK\x03\x04", b"ARROW1", b"\xff" * 4
ZSTD, LZ4 = b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18"
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": partial(pa.input_stream, compression="bz2"),
    ZSTD: partial(pa.input_stream, compression="zstd"),
    LZ4: partial(pa.input_stream, compression="lz4"),
    b"\xfd7zXZ": lzma.open,
}


class SizeBudget:
    """Counts the bytes that one source's files expand to, in order to stop decompression bombs."""

    def __init__(self) -> None:
        self.base_limit, self.stored_bytes, self.expanded_bytes = BASE_LIMIT_BYTES, 0, 0

    def remaining(self) -> int:
        return self.base_limit + MAX_RATIO * self.stored_bytes - self.expanded_bytes

    def credit(self, stored_bytes: int) -> None:
        self.stored_bytes += stored_bytes

    def charge(self, expanded_bytes: int, name: str) -> None:
        self.expanded_bytes += expanded_bytes
        if self.remaining() < 0:
            raise UserError(
                f"{name} expands past the limit of {self.base_limit // 2**20} MiB plus {MAX_RATIO} "
                "times the file size. If its rows really repeat that much, save it as plain JSONL, "
                "or move the repeated text to `data.system_prompt` or `data.prompt_template`."
            )


def unpack(
    file: Any, name: str, budget: SizeBudget, nested: bool = False
) -> Iterator[tuple[str, Any]]:
    """Decompress or unzip `file`, and yield the name and a file object of each file inside.

    A file that is neither compressed nor an archive is yielded unchanged. Parquet, Arrow and Excel
    files are seekable, and text files may not be. `nested` means that `file` is inside another
    file, so its size is not added to `budget.stored_bytes`.
    """

    def expand(stream: Any, name: str) -> Iterator[tuple[str, Any]]:
        def charge(data: bytes) -> None:
            rows = max(map(data.count, b"\n\r{"))  # Each of these may end a line or start a row.
            budget.charge(len(data) + ROW_BYTES * rows, name)

        return unpack(io.BufferedReader(_ObservedStream(stream, charge)), name, budget, True)

    head = file.peek(8)
    if magic := next(filter(head.startswith, _DECOMPRESSORS), None):
        # The budget grows only as compressed bytes are read, so a decompression bomb fails early.
        stored = _ObservedStream(file, lambda data: budget.credit(0 if nested else len(data)))
        yield from expand(_DECOMPRESSORS[magic](io.BufferedReader(stored)), name)
    elif not head.startswith((PARQUET, ZIP, ARROW_FILE, ARROW_STREAM)):
        yield name, file
    elif not file.seekable():
        with TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield from unpack(copy, name, budget, nested)
    else:
        budget.credit(0 if nested else file.seek(0, io.SEEK_END))
        archive = zipfile.ZipFile(file) if head.startswith(ZIP) else None
        members = archive.infolist() if archive else []
        if archive and "xl/workbook.xml" not in archive.namelist():
            for member in sorted(x.filename for x in members if not x.is_dir()):
                yield from expand(archive.open(member), f"{name}/{member}")
        else:  # A workbook stays whole, because its reader unzips it.
            budget.charge(sum(member.file_size for member in members), name)
            file.seek(0)
            yield name, file


class _ObservedStream(io.RawIOBase):
    """Reads from `stream`, and passes each chunk that it reads to `observe`."""

    def __init__(self, stream: Any, observe: Callable[[bytes], None]) -> None:
        self._stream, self._observe = stream, observe

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._observe(data := self._stream.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)


def check_columns(names: Sequence[str], origin: str) -> None:
    """Refuse a table that has too many columns, or two of the same name."""
    if len(names) > MAX_COLUMNS:
        raise UserError(f"{origin}: {TOO_WIDE}")
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{origin}: two columns are called `{twice[0]}`. Rename one.")
