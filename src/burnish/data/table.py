"""A source's rows, held compressed. As Python objects they would be many times the file's size."""

import pickle
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from burnish.data.readers.rows import MAX_COLUMNS, FileRows, Row, too_wide
from burnish.plugins.arguments import plain_name

_BLOCK_ROWS = 256
_BLOCK_BYTES = 2**22
"""A block ends at whichever of these it reaches first."""

_CODEC = pa.Codec("zstd", compression_level=1)


class RowTable:
    """Only what this process made from parsed rows is pickled, and it never leaves memory."""

    def __init__(self, parts: Iterable[FileRows]) -> None:
        self.columns: dict[str, None] = {}
        """Every name that a row has, in the order of their first use."""
        self._filled: dict[str, Row] = {}
        """For each column, the first row in which it has a value."""
        self._renamed: dict[str, str] = {}
        self._blocks: list[tuple[bytes, int]] = []
        self._edges = [0]
        """The index of each block's first row, and then the count of stored rows."""
        self._numbers = array("I")
        self._starts: list[int] = []
        self._labels: list[str] = []
        self._opened: tuple[int, list[Row]] = (-1, [])
        block: list[Row] = []
        held = 0
        for label, rows in parts:
            self._starts.append(len(self._numbers))
            self._labels.append(label)
            for number, row, size in rows:
                self._numbers.append(number)
                block.append(row)
                held += size
                if len(block) == _BLOCK_ROWS or held > _BLOCK_BYTES:
                    self._store(block)
                    block, held = [], 0
        if block:
            self._store(block)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Row:
        number = bisect_right(self._edges, index) - 1
        return self.block(number)[index - self._edges[number]]

    def take(self, indices: NDArray[Any]) -> Iterator[list[Row]]:
        """Yield the rows at the ascending `indices`, a block at a time."""
        for number, run in enumerate(np.split(indices, np.searchsorted(indices, self._edges[1:]))):
            if len(run):
                block = self.block(number)
                yield [block[place] for place in (run - self._edges[number]).tolist()]

    def origin(self, index: int) -> str:
        return f"{self._labels[bisect_right(self._starts, index) - 1]} {self._numbers[index]}"

    def sample(self) -> list[Row]:
        """The first rows, and enough others that each column with any value shows one."""
        return [*self.block(0), *(self.columns | row for row in self._filled.values())]

    def blocks(self) -> Iterator[list[Row]]:
        return map(self.block, range(len(self._blocks)))

    def block(self, number: int) -> list[Row]:
        """A column that a row lacks is None there, as it would be in a Parquet file."""
        if self._opened[0] != number:
            rows = pickle.loads(_CODEC.decompress(*self._blocks[number]))
            width = len(self.columns)
            self._opened = number, [r if len(r) == width else self.columns | r for r in rows]
        return self._opened[1]

    def _store(self, rows: list[Row]) -> None:
        if not set().union(*rows) <= self.columns.keys():
            for place, row in enumerate(rows):
                rows[place] = self._respelled(row)
                if len(self.columns) > MAX_COLUMNS:
                    raise too_wide(self.origin(self._edges[-1] + place))
        for name in self.columns.keys() - self._filled.keys():
            if example := next((row for row in rows if row.get(name) is not None), None):
                self._filled[name] = example
        data = pickle.dumps(rows, pickle.HIGHEST_PROTOCOL)
        self._blocks.append((_CODEC.compress(data, asbytes=True), len(data)))
        self._edges.append(self._edges[-1] + len(rows))

    def _respelled(self, row: Row) -> Row:
        """`Question` in one row or file is `question` in another, unless one row has both."""
        result = {}
        for name, value in row.items():
            if name not in self.columns:
                first = self._renamed.setdefault(plain_name(name), name)
                name = name if first in row or first in result else first
                self.columns.setdefault(name)
            result[name] = value
        return result
