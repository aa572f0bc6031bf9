"""Reads Parquet files and Arrow record batches, checking their decoded size before decoding."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count, pairwise, repeat
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from burnish.data.readers import limits
from burnish.data.readers.rows import Row, Rows
from burnish.errors import UserError

BATCH_ROWS = 1024
_BATCH_BYTES = 2**22
_MEASURED_ROWS = 4096
_open_parquet = partial(pq.ParquetFile, buffer_size=2**20, pre_buffer=False)


def read_batches(batches: Iterable[pa.RecordBatch], name: str, added: Row | None = None) -> Rows:
    """Convert record batches to rows, a few megabytes at a time. Each gets the `added` columns."""
    done = 0
    for batch, size in chain.from_iterable(map(_split, batches)):
        if not done:
            limits.check_columns(batch.schema.names, name)
            if _depth(pa.struct(batch.schema)) > limits.MAX_DEPTH:
                raise UserError(f"{name}: {limits.TOO_DEEP}")
        if size > limits.MAX_ROW_SIZE:
            raise UserError(f"{name}, row {done + 1}: {limits.TOO_LARGE}")
        rows = _values(batch.to_struct_array())
        rows = [row | added for row in rows] if added else rows
        yield from zip(repeat(f"{name}, row"), count(done + 1), rows, repeat(size // len(batch)))
        done += len(batch)


def parquet_batches(file: IO[bytes], name: str, budget: limits.SizeBudget) -> Iterator[Any]:
    """Count a Parquet file's decoded size against `budget`, then yield batches of a few MB."""
    budget.base_limit = limits.PARQUET_BASE_LIMIT_BYTES
    with _open_parquet(file) as table:
        groups = list(_measure(file, table.metadata, name, budget))
        for number, (rows, unmeasured_row) in enumerate(groups):
            rows = min(rows, budget.remaining() // unmeasured_row) if unmeasured_row else rows
            for batch in table.iter_batches(max(rows, 1), [number], use_threads=False):
                if unmeasured_row:
                    budget.charge(sum(map(decoded_size, batch.columns)), name)
                yield batch


def _measure(
    file: IO[bytes], metadata: pq.FileMetaData, name: str, budget: limits.SizeBudget
) -> Iterator[tuple[int, int]]:
    """Count each row group's decoded size against `budget`, without decoding its values.

    The size comes from the Parquet footer and the dictionary indices. Yields two numbers for each
    row group: how many rows fit in a batch, and an upper bound on the bytes per row of the columns
    that cannot be measured without decoding them.
    """
    columns = [metadata.schema.column(n) for n in range(metadata.num_columns)]
    texts = [n for n, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY"]
    encoded = _open_parquet(file, metadata=metadata, read_dictionary=texts)
    leaves = list(_leaves(pa.struct(encoded.schema_arrow)))
    for number in range(metadata.num_row_groups):
        group, before, unmeasured_row = metadata.row_group(number), budget.expanded_bytes, 0
        budget.charge(limits.ROW_BYTES * group.num_rows, name)
        for index, (column, (kind, repeats)) in enumerate(zip(columns, leaves, strict=True)):
            chunk = group.column(index)
            values = max(chunk.num_values, repeats * group.num_rows)
            width = max(limits.VALUE_BYTES, column.length)
            budget.charge(chunk.total_uncompressed_size + width * values, name)
            encodings = " ".join(chunk.encodings)
            shares_text = "DICTIONARY" in encodings or "DELTA_BYTE_ARRAY" in encodings
            if column.physical_type != "BYTE_ARRAY" or not shares_text or not group.num_rows:
                continue
            if pa.types.is_dictionary(kind) and "DELTA" not in encodings:
                for size in _dictionary_sizes(encoded, number, index):
                    budget.charge(size, name)
                continue
            # pyarrow cannot measure this column without decoding it, so assume that each value is
            # as long as the whole chunk.
            row = chunk.total_uncompressed_size * -(-values // group.num_rows)
            if row > budget.remaining() and values > group.num_rows:
                budget.charge(row, f"{name} needs smaller row groups: at worst, `{column.path}`")
            unmeasured_row += row
        size = max(budget.expanded_bytes - before, 1)
        yield min(BATCH_ROWS, _BATCH_BYTES * group.num_rows // size), unmeasured_row


def _dictionary_sizes(encoded: pq.ParquetFile, group: int, column: int) -> Iterator[int]:
    """Yield the decoded bytes of a column chunk's dictionary-encoded values, batch by batch."""
    entries = None
    for batch in encoded.reader.iter_batches(_MEASURED_ROWS, [group], [column], use_threads=False):
        leaf = batch.column(0)
        while not pa.types.is_dictionary(leaf.type):
            leaf = leaf.field(0) if pa.types.is_struct(leaf.type) else leaf.values
        yield decoded_size(leaf)
        if entries and len(leaf.dictionary) > entries:
            return  # The writer's dictionary was full, so the rest are plain values.
        entries = len(leaf.dictionary)


def _leaves(kind: pa.DataType, repeats: int = 1) -> Iterator[tuple[pa.DataType, int]]:
    """Yield each leaf column's type, and the minimum number of values that it has per row.

    That number is above 1 in a fixed-size list, which has all its values even in a null row.
    """
    if isinstance(kind, pa.BaseExtensionType):
        yield from ((kind, n) for _, n in _leaves(kind.storage_type, repeats))
    elif not kind.num_fields:
        yield kind, repeats
    for n in range(kind.num_fields):
        yield from _leaves(kind.field(n).type, repeats * getattr(kind, "list_size", 1))


def decoded_size(array: pa.Array) -> int:
    """Return the size of `array` in bytes, counting a dictionary's value each time it is used."""
    kind, own = array.type, limits.VALUE_BYTES * len(array)
    if isinstance(kind, pa.BaseExtensionType):
        return decoded_size(array.storage)
    if pa.types.is_dictionary(kind) and not pa.types.is_primitive(kind.value_type):
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return own + pc.sum(lengths, min_count=0).as_py()
    if pa.types.is_struct(kind):
        return own + sum(map(decoded_size, array.flatten()))
    if pa.types.is_map(kind):
        first, last = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return own + decoded_size(array.values[first:last])
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return own + decoded_size(array.flatten())
    return max(own, array.nbytes)


def _split(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Split `batch` in halves until each slice has one row or at most `_BATCH_BYTES`.

    Yields each slice with its decoded size.
    """
    size = sum(map(decoded_size, batch.columns))
    if size > _BATCH_BYTES and (half := len(batch) // 2):
        yield from chain(_split(batch[:half]), _split(batch[half:]))
    elif len(batch):
        yield batch, size


def _values(array: pa.Array) -> list[Any]:
    """Convert an array to Python values. Unlike `to_pylist`, maps become dicts at any depth."""
    kind = array.type
    if pa.types.is_float32(kind):  # Otherwise 0.1 would read as 0.10000000149.
        return array.cast(pa.string()).cast(pa.float64()).to_pylist()
    if pa.types.is_map(kind):
        return [pairs and dict(pairs) for pairs in array.to_pylist()]
    if pa.types.is_struct(kind) and kind.num_fields:
        rows = zip(*map(_values, array.flatten()), strict=True)
        values: list[Any] = list(map(dict, map(zip, repeat([field.name for field in kind]), rows)))
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        edges = array.offsets.to_numpy()
        items = _values(array.values.slice(edges[0], edges[-1] - edges[0]))
        values = [items[start:stop] for start, stop in pairwise((edges - edges[0]).tolist())]
    else:
        return array.to_pylist()
    for index in pc.indices_nonzero(array.is_null()).to_pylist():
        values[index] = None
    return values


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(n).type) for n in range(kind.num_fields)), default=0)
