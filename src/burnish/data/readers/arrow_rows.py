"""Parquet files, and other tables in Arrow's form."""

from collections.abc import Iterable
from itertools import pairwise
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.data.readers.rows import DEEPEST, LARGEST_ROW, Rows, too_deep, too_large
from burnish.errors import UserError

BATCH_ROWS = 1024


def read_parquet(file: IO[bytes], name: str) -> Rows:
    with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        yield from read_batches(table.iter_batches(BATCH_ROWS, use_threads=False), name)


def read_batches(batches: Iterable[pa.RecordBatch], name: str) -> Rows:
    done = 0
    for batch in batches:
        names = batch.schema.names
        if not done:
            if twice := [column for column in names if names.count(column) > 1]:
                raise UserError(f"{name}: two columns are called `{twice[0]}`. Rename one.")
            if any(_depth(field.type) >= DEEPEST for field in batch.schema):
                raise too_deep(name)
        if batch.nbytes > LARGEST_ROW:
            for row in range(len(batch)):
                if batch.slice(row, 1).nbytes > LARGEST_ROW:
                    raise too_large(f"{name}, row {done + row + 1}")
        yield from enumerate(_objects(names, batch.columns), start=done + 1)
        done += len(batch)


def _objects(names: list[str], columns: Iterable[pa.Array]) -> list[dict[str, Any]]:
    rows = zip(*map(_values, columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _values(array: pa.Array) -> list[Any]:
    """As `to_pylist`, which is many times slower on nested columns."""
    kind = array.type
    if pa.types.is_float32(kind):  # else 0.1 would read as 0.10000000149
        return array.cast(pa.string()).cast(pa.float64()).to_pylist()
    if pa.types.is_map(kind):
        return [pairs and dict(pairs) for pairs in array.to_pylist()]
    if pa.types.is_struct(kind) and kind.num_fields:
        values: list[Any] = _objects([field.name for field in kind], array.flatten())
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        edges = array.offsets.to_numpy()
        items = _values(array.values.slice(edges[0], edges[-1] - edges[0]))
        values = [items[start:stop] for start, stop in pairwise((edges - edges[0]).tolist())]
    else:
        return array.to_pylist()
    if array.null_count:
        return [
            x if ok else None for x, ok in zip(values, array.is_valid().to_pylist(), strict=True)
        ]
    return values


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(n).type) for n in range(kind.num_fields)), default=0)
