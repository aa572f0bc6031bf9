"""Finding a dataset's columns by name, and reading a column's value from a row."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from burnish.chat.literals import is_blank, parse_literal
from burnish.data.readers.rows import Row
from burnish.errors import UserError, did_you_mean
from burnish.plugins.calling import to_argument_name

Column = tuple[str, ...]
"""The path to a value in a row: the column's name, then the names of any nested fields."""

HIDING_ADVICE = "If the model should not see this column, list it in `data.hidden_columns`"


class ColumnFinder:
    """Finds one source's columns from a sample of its rows, each of which has all the columns.

    Case and spaces in a name do not matter. A dotted name, such as `reward_model.ground_truth`,
    refers to a nested field.
    """

    def __init__(self, path: str, sample: Sequence[Row], skipped: Collection[str] = ()) -> None:
        """`skipped` names the columns that `find_by_content` never returns."""
        self.path, self.sample, self.skipped = path, sample, skipped
        self.names = list(sample[0])

    def skipping(self, names: Iterable[str]) -> "ColumnFinder":
        """Return a finder whose `find_by_content` also skips the columns with these names."""
        more = [column[0] for name in names for column in self.find_all(name)]
        return ColumnFinder(self.path, self.sample, [*self.skipped, *more])

    def find_all(self, name: str) -> list[Column]:
        """Return the columns with this name. If one has exactly this spelling, return only it."""
        for top, *inside in dict.fromkeys([(name,), tuple(name.split("."))]):
            if matches := [x for x in self.names if to_argument_name(x) == to_argument_name(top)]:
                columns = [(match, *inside) for match in ([top] if top in matches else matches)]
                return [column for column in columns if not inside or self._is_filled(column)]
        return []

    def find(self, name: str, key: str) -> Column | None:
        """Return the column with this name. If several have it, the error says to set `key`."""
        if len(columns := self.find_all(name)) > 1:
            listed = " and ".join(f"`{column[0]}`" for column in columns)
            raise UserError(f"{self.path} has the columns {listed}. Name one in `{key}`.")
        return columns[0] if columns else None

    def find_for_setting(self, key: str, value: str | None, usual: Iterable[str]) -> Column | None:
        """Return the column that the setting `key` names in `value`.

        If the setting is null, return the first of the `usual` columns that has any value.
        """
        if value is None:
            found = [column for name in usual if (column := self.find(name, key))]
            return next(filter(self._is_filled, found), next(iter(found), None))
        if (column := self.find(value, key)) is None:
            hint = did_you_mean(value, self.names)
            raise UserError(f"`{key}`: {self.path} has no column `{value}`. {hint}")
        return column

    def find_by_content(
        self, names: Iterable[str], fits: Callable[[Any], Any] = str
    ) -> Column | None:
        """Return the first column among `names` that has a sampled value which `fits` accepts.

        To reject a value, `fits` returns something false or raises `ValueError`. One accepted value
        is enough, so that a damaged row is refused later and does not hide the whole column.
        """
        for column in (column for name in names for column in self.find_all(name)):
            if column[0] in self.skipped or not self._is_filled(column):
                continue
            values = [x for row in self.sample if has_content(x := value_at(row, column))]
            for value in values:
                with suppress(ValueError):
                    if fits(value):
                        return column
            if not values:  # The rows after the sample may have some.
                return column
        return None

    def _is_filled(self, column: Column) -> bool:
        return any(value_at(row, column) is not None for row in self.sample)


def value_at(row: Mapping[str, Any], column: Column) -> Any:
    """Return a row's value at a column path, or None if a nested field is missing."""
    value = row[column[0]]
    for name in column[1:]:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            with suppress(ValueError):
                value = parse_literal(value)
        value = value.get(name) if isinstance(value, dict) else None
    return value


def read_column(row: Row, column: Column, parse: Callable[..., Any], *arguments: Any) -> Any:
    """Call `parse` on a column's value, and put the column's name at the start of any error."""
    try:
        return parse(value_at(row, column), *arguments)
    except ValueError as error:
        raise ValueError(f"`{'.'.join(column)}` {error}") from None


def has_content(value: Any) -> bool:
    """Return whether a cell holds anything but a blank, an empty list or an empty mapping."""
    return not is_blank(value) and value not in ([], "[]", {}, "{}")


def takes_column(parameters: Collection[str] | None, name: str) -> bool:
    """Return whether a user's function receives the column `name`.

    `parameters` are its parameters' names, or None if it takes `columns` or `**kwargs`.
    """
    return parameters is None or name in parameters or to_argument_name(name) in parameters
