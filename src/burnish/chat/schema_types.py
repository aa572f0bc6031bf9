"""Finds which JSON types a tool's schema declares for a value."""

from typing import Any

_VALUE_TYPES = {str: "string", type(None): "null"}


def declared_types(schema: Any, root: Any = None) -> set[str]:
    """Return the types that a JSON schema names, and "string" or "null" if it lists such a value.

    A `$ref` to a definition in the schema `root` is followed, as pydantic writes one for an enum.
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
            types |= declared_types(root[section].get(name))  # Without `root`, it cannot loop.
    return types
