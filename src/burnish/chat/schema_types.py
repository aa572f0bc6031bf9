"""Finds which JSON types a tool's schema declares for a value."""

from typing import Any

_VALUE_TYPES = {str: "string", type(None): "null"}


def declared_types(schema: Any, root: Any = None) -> set[str]:
    """Return the names of the types that a JSON schema allows.

    A string or a null in `enum` or `const` adds "string" or "null". A `$ref` is looked up in the
    schema `root`, because pydantic writes an enum as a `$ref`.
    """
    if not isinstance(schema, dict):
        return set()

    def listed(key: str) -> list[Any]:
        found = schema.get(key) or []  # Parquet pads a schema's missing keys with nulls.
        return found if isinstance(found, list) else [found]

    types = {name for name in listed("type") if isinstance(name, str)}
    values = (*listed("enum"), *listed("const"))
    types.update(_VALUE_TYPES[type(value)] for value in values if type(value) in _VALUE_TYPES)
    if schema.get("nullable") is True:
        types.add("null")
    for option in (*listed("anyOf"), *listed("oneOf"), *listed("allOf")):
        types |= declared_types(option, root)
    match str(schema.get("$ref")).split("/"), root:
        case ["#", section, name], dict() if isinstance(root.get(section), dict):
            # `root` is not passed on, so that a cyclic `$ref` cannot recurse forever.
            types |= declared_types(root[section].get(name))
    return types
