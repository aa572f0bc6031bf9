"""Reads Parquet files, checking their decoded size before any row is decoded."""

from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.data.readers.arrow_rows import (
    BATCH_BYTES,
    BATCH_ROWS,
    VALUE_BYTES,
    check_schema,
    decoded_size,
    read_batches,
)
from burnish.data.readers.expansion import ROW_BYTES, ExpansionBudget
from burnish.data.readers.rows import Rows
from burnish.errors import UserError

_BUFFER_BYTES = 2**20
_MEASURED_ROWS = 4096


class _RowGroup(NamedTuple):
    size: int
    """Its decoded bytes, as far as they can be known without decoding it."""
    unmeasured_row: int
    """What a row may take in the columns that cannot be measured. 0 if there are none."""


def read_parquet(file: IO[bytes], name: str, budget: ExpansionBudget) -> Rows:
    return read_batches(parquet_batches(file, name, budget), name)


def parquet_batches(
    file: IO[bytes], name: str, budget: ExpansionBudget
) -> Iterator[pa.RecordBatch]:
    """Decode the file in batches of a few megabytes, and charge it to `budget`."""
    budget.allow_parquet()
    with pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False) as table:
        check_schema(table.schema_arrow, name)
        groups = list(_measure(file, table.metadata, name, budget))
        for number, (size, unmeasured_row) in enumerate(groups):
            rows = BATCH_BYTES * table.metadata.row_group(number).num_rows // max(size, 1)
            if unmeasured_row:
                rows = min(rows, budget.left // unmeasured_row)
            rows = max(1, min(rows, BATCH_ROWS))
            for batch in table.iter_batches(rows, [number], use_threads=False):
                if unmeasured_row:
                    budget.charge(sum(map(decoded_size, batch.columns)), name)
                yield batch


def _measure(
    file: IO[bytes], metadata: pq.FileMetaData, name: str, budget: ExpansionBudget
) -> Iterator[_RowGroup]:
    """Measure each row group, and charge it to `budget`.

    The footer gives what compression and run-length encoding hide. It does not give what a
    dictionary's indices expand to, so those are read while they are still indices.
    """
    columns = [metadata.schema.column(n) for n in range(metadata.num_columns)]
    texts = [n for n, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY"]
    encoded = pq.ParquetFile(
        file, metadata=metadata, read_dictionary=texts, buffer_size=_BUFFER_BYTES, pre_buffer=False
    )
    leaves = [leaf for field in encoded.schema_arrow for leaf in _leaves(field.type)]
    for number in range(metadata.num_row_groups):
        group, left, unmeasured_row = metadata.row_group(number), budget.left, 0
        budget.charge(ROW_BYTES * group.num_rows, name)
        for index, (column, (kind, repeats)) in enumerate(zip(columns, leaves, strict=True)):
            chunk = group.column(index)
            values = max(chunk.num_values, repeats * group.num_rows)
            width = max(VALUE_BYTES, column.length)
            budget.charge(chunk.total_uncompressed_size + width * values, name)
            encodings = " ".join(chunk.encodings)
            shares_text = "DICTIONARY" in encodings or "DELTA_BYTE_ARRAY" in encodings
            if column.physical_type != "BYTE_ARRAY" or not shares_text or not group.num_rows:
                continue
            if pa.types.is_dictionary(kind) and "DELTA" not in encodings:
                for size in _dictionary_sizes(encoded, number, index):
                    budget.charge(size, name)
                continue
            # pyarrow can only decode these, and each value may be as long as the whole chunk.
            row = chunk.total_uncompressed_size * -(-values // group.num_rows)
            if row > budget.left and values > group.num_rows:
                raise UserError(
                    f"{name}: one row of `{column.path}` may expand past "
                    f"{budget.describe_limit()}. Save the file with smaller row groups, or as "
                    "JSONL."
                )
            unmeasured_row += row
        yield _RowGroup(left - budget.left, unmeasured_row)


def _dictionary_sizes(encoded: pq.ParquetFile, group: int, column: int) -> Iterator[int]:
    """Yield the decoded bytes of a column chunk's dictionary-encoded values, batch by batch."""
    entries = None
    for batch in encoded.reader.iter_batches(_MEASURED_ROWS, [group], [column], use_threads=False):
        leaf = batch.column(0)
        while not pa.types.is_dictionary(leaf.type):
            leaf = leaf.field(0) if pa.types.is_struct(leaf.type) else leaf.values
        yield decoded_size(leaf)
        if entries and len(leaf.dictionary) > entries:
            return  # the writer's dictionary was full, so the rest are plain values
        entries = len(leaf.dictionary)


def _leaves(kind: pa.DataType, repeats: int = 1) -> Iterator[tuple[pa.DataType, int]]:
    """Yield each Parquet column's type, and the slots that it fills even in a row that is null."""
    if isinstance(kind, pa.BaseExtensionType):
        yield from ((kind, n) for _, n in _leaves(kind.storage_type, repeats))
    elif not kind.num_fields:
        yield kind, repeats
    for n in range(kind.num_fields):
        yield from _leaves(kind.field(n).type, repeats * getattr(kind, "list_size", 1))
