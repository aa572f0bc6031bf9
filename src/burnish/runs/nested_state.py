"""Splits nested Python state into JSON and arrays, so that it can be stored without a pickle."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

Array = TypeVar("Array")

_SEQUENCES = {"list": list, "tuple": tuple}


def split_state(state: Any, array_type: type[Array], prefix: str) -> tuple[Any, dict[str, Array]]:
    """Split `state` into a JSON value and a dict of its arrays, named `prefix` plus a number.

    Unlike plain JSON, the encoding preserves tuples and non-string keys. Raises `TypeError` for a
    value that `join_state` could not rebuild.
    """
    arrays: dict[str, Array] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in (str, int, float, bool, type(None)):
            return value
        if isinstance(value, array_type):
            arrays[name := f"{prefix}{len(arrays)}"] = value
            return {"array": name}
        if type(value) is dict:
            return {"dict": [[encode(key), encode(entry)] for key, entry in value.items()]}
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: list(map(encode, value))}
        raise TypeError(f"it holds a value of type `{type(value).__name__}`")

    return encode(state), arrays


def join_state(encoded: Any, arrays: Mapping[str, Any]) -> Any:
    """Rebuild the state that `split_state` took apart. The arrays are not copied."""
    if not isinstance(encoded, dict):
        return encoded
    ((kind, contents),) = encoded.items()
    if kind == "array":
        return arrays[contents]
    if kind == "dict":
        return {join_state(key, arrays): join_state(entry, arrays) for key, entry in contents}
    return _SEQUENCES[kind](join_state(entry, arrays) for entry in contents)
