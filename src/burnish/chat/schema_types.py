"""Finds which types and values a tool's JSON schema declares for an argument."""

from collections.abc import Iterator
from typing import Any


def declared_types(schema: Any, root: Any = None) -> set[str]:
    """Return the types that a schema names. They include "null" if it allows null in any way.

    `root` is the schema that holds the definitions which a `$ref` can point to.
    """
    options = list(_alternatives(schema, root))
    types = {name for x in options for name in _as_list(x.get("type")) if isinstance(name, str)}
    is_nullable = any(x.get("nullable") is True for x in options)
    return types | {"null"} if is_nullable or None in listed_values(schema, root) else types


def listed_values(schema: Any, root: Any = None) -> list[Any]:
    """Return the values that a schema lists in `enum` or `const`."""
    options = _alternatives(schema, root)
    return [value for x in options for key in ("enum", "const") for value in _as_list(x.get(key))]


def _alternatives(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """Yield a schema, the schemas that it combines, and any definition that they refer to."""
    if not isinstance(schema, dict):
        return
    yield schema
    for key in ("anyOf", "oneOf", "allOf"):
        for option in _as_list(schema.get(key)):
            yield from _alternatives(option, root)
    match str(schema.get("$ref")).split("/"), root:
        case ["#", section, name], dict() if isinstance(root.get(section), dict):
            # Passing no root follows only one `$ref`, so a recursive schema cannot loop forever.
            yield from _alternatives(root[section].get(name), None)


def _as_list(value: Any) -> list[Any]:
    if value is None:  # Parquet pads a schema's missing keys with nulls.
        return []
    return value if isinstance(value, list) else [value]
