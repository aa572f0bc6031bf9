"""Limits how far compressed or encoded files may expand, to stop decompression bombs."""

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO, Any

from burnish.errors import UserError

FREE_BYTES = 2**27
MAX_RATIO = 500
"""A source may expand to `FREE_BYTES`, plus this many times the size of its files."""
PARQUET_FREE_BYTES = 2**29
"""Replaces `FREE_BYTES` for Parquet, which stores a constant column in almost no space. A stream
keeps the lower limit, because it must be read up to the limit before it can be refused."""
ROW_BYTES = 100
"""What a row counts for beyond its own size, since even an empty one takes time and memory."""


class ExpansionBudget:
    """The bytes that the files of one source may still expand to."""

    def __init__(self) -> None:
        self.left = self._free_bytes = FREE_BYTES

    def allow_parquet(self) -> None:
        """Raise the free allowance to that of Parquet. The files of a source share it."""
        self.left += PARQUET_FREE_BYTES - self._free_bytes
        self._free_bytes = PARQUET_FREE_BYTES

    def describe_limit(self) -> str:
        return f"the limit of {self._free_bytes // 2**20} MiB plus {MAX_RATIO} times the file size"

    def credit(self, stored_bytes: int) -> None:
        self.left += MAX_RATIO * stored_bytes

    def charge(self, expanded_bytes: int, name: str) -> None:
        self.left -= expanded_bytes
        if self.left < 0:
            raise UserError(
                f"{name} expands past {self.describe_limit()}. If its rows really repeat that "
                "much, save it as plain JSONL, or move the repeated text to `data.system_prompt` "
                "or `data.prompt_template`."
            )


class BoundedStream(io.RawIOBase):
    """A decompressed stream that charges what is read from it to a budget."""

    def __init__(
        self, stream: Any, name: str, budget: ExpansionBudget, stored: IO[bytes] | None = None
    ) -> None:
        """`stored` is the compressed file under `stream`, if the budget has not had its size.

        It is credited as it is read, so a long file that only repeats itself is refused early.
        """
        self._stream, self._name, self._budget, self._stored = stream, name, budget, stored
        self._credited = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        if self._stored:
            position = self._stored.tell()
            self._budget.credit(position - self._credited)
            self._credited = position
        rows = max(map(data.count, b"\n\r{"))  # each may end a line or start a row
        self._budget.charge(len(data) + ROW_BYTES * rows, self._name)
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def seekable_copy(stream: Any) -> Iterator[IO[bytes]]:
    """Copy a decompressed stream to a temporary file, for a format that is read out of order."""
    with TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        file.seek(0)
        yield file
