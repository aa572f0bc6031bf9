"""Compressed in-memory storage for a dataset's rows.

As Python objects, the rows would take many times the size of their file.
"""

import pickle
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from burnish.chat.image_files import Folder
from burnish.data.image_folders import find_image_folder
from burnish.data.readers import limits
from burnish.data.readers.rows import Row, Rows
from burnish.errors import UserError
from burnish.plugins.calling import to_argument_name

_BLOCK_ROWS = 256
_BLOCK_BYTES = 2**22
"""A block ends when it reaches `_BLOCK_ROWS` rows or `_BLOCK_BYTES` bytes."""

_CODEC = pa.Codec("zstd", compression_level=1)


class RowTable:
    """Rows in zstd-compressed blocks, with random access by index.

    Unpickling is safe here: this process pickles the rows that it parsed, and the bytes never leave
    its memory.
    """

    def __init__(self, rows: Rows) -> None:
        self.columns: dict[str, None] = {}
        """Every column name, in order of first appearance. The dict is an ordered set."""
        self._examples: dict[str, Row] = {}
        """For each column, the first row in which it has a value."""
        self._first_spelling: dict[str, str] = {}
        self._compressed = bytearray()
        """All compressed blocks in one buffer, as thousands of objects would fragment the heap."""
        self._blocks: list[tuple[slice, int]] = []
        """Each block's place in `_compressed`, and its decompressed size."""
        self._block_starts = [0]
        """The index of each block's first row, and then the count of stored rows."""
        self._line_numbers = array("I")
        self._file_starts: list[int] = []
        self._file_labels: list[str] = []
        self._file_folders: list[Folder] = []
        self._cached_block: tuple[int, list[Row]] = (-1, [])
        block: list[Row] = []
        block_bytes = 0
        for label, number, row, size in rows:
            if not self._file_labels or label != self._file_labels[-1]:
                self._file_starts.append(len(self._line_numbers))
                self._file_labels.append(label)
                self._file_folders.append(find_image_folder(label.rpartition(", ")[0]))
            if size > limits.MAX_ROW_SIZE:
                raise UserError(f"{label} {number}: {limits.TOO_LARGE}")
            self._line_numbers.append(number)
            block.append(row)
            block_bytes += size
            if len(block) == _BLOCK_ROWS or block_bytes > _BLOCK_BYTES:
                self._store(block)
                block, block_bytes = [], 0
        if block:
            self._store(block)

    def __len__(self) -> int:
        return len(self._line_numbers)

    def __getitem__(self, index: int) -> Row:
        number = bisect_right(self._block_starts, index) - 1
        return self.block(number)[index - self._block_starts[number]]

    def take(self, indices: NDArray[Any]) -> Iterator[list[Row]]:
        """Yield the rows at the ascending `indices`, a block at a time."""
        runs = np.split(indices, np.searchsorted(indices, self._block_starts[1:]))
        for number, run in enumerate(runs):
            if len(run):
                block = self.block(number)
                yield [block[offset] for offset in (run - self._block_starts[number]).tolist()]

    def origin(self, index: int) -> str:
        """Return where a row came from, for messages, such as "train.jsonl, line 7"."""
        label = self._file_labels[bisect_right(self._file_starts, index) - 1]
        return f"{label} {self._line_numbers[index]}"

    def folder(self, index: int) -> Folder:
        """Return the folder from which a row's relative image paths start."""
        return self._file_folders[bisect_right(self._file_starts, index) - 1]

    def sample(self) -> list[Row]:
        """Return the first block of rows, plus an example row for each column that has a value."""
        return [*self.block(0), *(self.columns | row for row in self._examples.values())]

    def blocks(self) -> Iterator[list[Row]]:
        return map(self.block, range(len(self._blocks)))

    def block(self, number: int) -> list[Row]:
        """Decompress a block of rows. A column that a row lacks is None, as in a Parquet file."""
        if self._cached_block[0] != number:
            place, size = self._blocks[number]
            rows = pickle.loads(_CODEC.decompress(self._compressed[place], size))
            width = len(self.columns)
            self._cached_block = number, [r if len(r) == width else self.columns | r for r in rows]
        return self._cached_block[1]

    def _store(self, rows: list[Row]) -> None:
        if not set().union(*rows) <= self.columns.keys():
            for offset, row in enumerate(rows):
                rows[offset] = self._unify_names(row)
                if len(self.columns) > limits.MAX_COLUMNS:
                    origin = self.origin(self._block_starts[-1] + offset)
                    raise UserError(f"{origin}: {limits.TOO_WIDE}")
        for name in self.columns.keys() - self._examples.keys():
            if example := next((row for row in rows if row.get(name) is not None), None):
                self._examples[name] = example
        data = pickle.dumps(rows, pickle.HIGHEST_PROTOCOL)
        start = len(self._compressed)
        self._compressed += _CODEC.compress(data, asbytes=True)
        self._blocks.append((slice(start, len(self._compressed)), len(data)))
        self._block_starts.append(self._block_starts[-1] + len(rows))

    def _unify_names(self, row: Row) -> Row:
        """Rename a row's columns to their first spelling, as with `Question` and `question`.

        The two names stay separate if one row has both.
        """
        result = {}
        for name, value in row.items():
            if name not in self.columns:
                first = self._first_spelling.setdefault(to_argument_name(name), name)
                name = name if first in row or first in result else first
                self.columns.setdefault(name)
            result[name] = value
        return result
