"""Data that was passed to `burnish.train`, which the config names by a `memory:` location."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from burnish.data.readers.hub_datasets import read_dataset
from burnish.data.readers.json_rows import read_objects
from burnish.data.readers.limits import check_columns
from burnish.data.readers.rows import Row, Rows
from burnish.errors import UserError

_tables: ContextVar[Mapping[str, Any]] = ContextVar("tables")


@contextmanager
def register_tables(tables: Mapping[str, Any]) -> Iterator[None]:
    """Make `tables` readable within the block. Their keys are their `memory:` locations."""
    token = _tables.set(tables)
    try:
        yield
    finally:
        _tables.reset(token)


def library_of(value: Any) -> str | None:
    """Return "datasets" or "pandas" if `value` is a table from that library. Imports neither."""
    names = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict", "DataFrame")
    libraries = {x.__module__.partition(".")[0] for x in type(value).__mro__ if x.__name__ in names}
    return next(iter(libraries & {"datasets", "pandas"}), None)


def read_rows(location: str, key: str) -> Rows:
    """Read the data at a `memory:` location. `key` is the setting that holds it."""
    if (table := _tables.get({}).get(location)) is None:
        raise UserError(
            f"`{key}` was passed to `burnish.train` as a Python object, and a run does not store "
            f"its rows. Save them to a file and give {key}=FILE."
        )
    if (library := library_of(table)) == "datasets":
        return read_dataset(table, location, key, 'dataset["NAME"]')
    return read_objects(_frame_rows(table, location) if library else table, location)


def _frame_rows(frame: Any, name: str) -> Iterator[Row]:
    """Yield a DataFrame's rows, with None for each missing value. A named index is a column."""
    frame = frame.reset_index([x for x in frame.index.names if x and x not in frame.columns])
    check_columns(names := list(map(str, frame.columns)), name)
    columns = (zip(column.array, column.isna(), strict=True) for _, column in frame.items())
    for cells in zip(*columns, strict=True):
        yield dict(zip(names, (None if missing else x for x, missing in cells), strict=True))
