"""Converts Arrow record batches to rows, within the limits on row size and nesting."""

from collections.abc import Iterable, Iterator
from itertools import count, pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from burnish.data.readers.rows import (
    DEEPEST,
    LARGEST_ROW,
    MAX_COLUMNS,
    Rows,
    too_deep,
    too_large,
    too_wide,
)
from burnish.errors import UserError

BATCH_ROWS = 1024
BATCH_BYTES = 2**22
VALUE_BYTES = 8
"""The least that a value counts for, since a null or a bit is a pointer in Python."""


def read_batches(batches: Iterable[pa.RecordBatch], name: str) -> Rows:
    done = 0
    for whole in batches:
        if not done:
            check_schema(whole.schema, name)
        for batch, size in _split(whole):
            if size > LARGEST_ROW:
                raise too_large(f"{name}, row {done + 1}")
            rows = _objects(batch.schema.names, batch.columns)
            yield from zip(count(done + 1), rows, repeat(size // max(len(batch), 1)))
            done += len(batch)


def check_schema(schema: pa.Schema, name: str) -> None:
    names = schema.names
    if len(names) > MAX_COLUMNS:
        raise too_wide(name)
    if twice := [column for column in names if names.count(column) > 1]:
        raise UserError(f"{name}: two columns are called `{twice[0]}`. Rename one.")
    if any(_depth(field.type) >= DEEPEST for field in schema):
        raise too_deep(name)


def decoded_size(array: pa.Array) -> int:
    """Return the bytes that `array` takes once each value that it shares or repeats is copied."""
    kind, own = array.type, VALUE_BYTES * len(array)
    if isinstance(kind, pa.BaseExtensionType):
        return decoded_size(array.storage)
    if pa.types.is_dictionary(kind):
        lengths = _lengths(array.dictionary)[array.indices.drop_null().to_numpy()]
        return own + int(lengths.sum())
    if pa.types.is_run_end_encoded(kind):
        edges = np.r_[0, array.run_ends.to_numpy()].clip(array.offset, array.offset + len(array))
        return own + int(np.diff(edges) @ _lengths(array.values))
    if pa.types.is_struct(kind):
        return own + sum(map(decoded_size, array.flatten()))
    if pa.types.is_map(kind):
        first, last = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return own + decoded_size(array.values[first:last])
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return own + decoded_size(array.flatten())
    return max(own, array.nbytes)


def _lengths(values: pa.Array) -> Any:
    """Return the decoded bytes of each value, as a NumPy array."""
    if isinstance(values, pa.StringArray | pa.LargeStringArray | pa.BinaryArray):
        return pc.binary_length(values).fill_null(0).to_numpy().astype(np.int64)
    return np.array([decoded_size(values.slice(n, 1)) for n in range(len(values))], np.int64)


def _split(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Halve `batch` until each part is one row or within `BATCH_BYTES`. Yields their sizes too."""
    size = sum(map(decoded_size, batch.columns))
    if size <= BATCH_BYTES or len(batch) == 1:
        yield batch, size
    else:
        yield from _split(batch.slice(0, len(batch) // 2))
        yield from _split(batch.slice(len(batch) // 2))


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
