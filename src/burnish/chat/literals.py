"""Converts lists and objects to and from the text of a table's cell, without evaluating code."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

_STRING = re.compile(r"""(?s:'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)""")
# Strings are matched whole, so that a space inside one is never taken for a separator of items.
_VALUE_END = re.compile(rf"""(?:{_STRING.pattern}|[\w.\]}})])(?P<gap>\s++(?=[-\w'"\[{{(.]))?""")
_NUMPY_WRAPPER = re.compile(r"array|list|np\.\w+")
_NESTED = (dict, list)
_MAX_DEPTH = 64
_MAX_SYNTAX = 2**18
"""The maximum number of characters in a Python literal, not counting the contents of its strings.
This limits the memory that Python's parser uses."""


def is_blank(value: Any) -> bool:
    """Return whether a cell is empty: None, whitespace, or NaN, which is pandas' missing value."""
    return not value.strip() if isinstance(value, str) else value is None or value != value


def to_text(value: Any, convert: Callable[[Any], str] = str) -> str:
    """Return a string unchanged, and any other value as JSON. `convert` handles non-JSON types."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=convert)


def parse_literal(text: str) -> Any:
    """Parse JSON, or the `repr` that pandas writes for a Python or NumPy value in a CSV cell.

    Raises `ValueError` with a message that completes a sentence about the cell.
    """
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            value = _parse_python(text.strip())
    except (MemoryError, RecursionError):
        raise ValueError("is too large or too deeply nested to parse as text") from None
    except (SyntaxError, ValueError, TypeError):
        raise ValueError(f"is not valid JSON, or a whole Python literal: {text!r:.80}") from None
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        containers = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, _NESTED)
        )
        if not (level := [item for container in containers for item in container]):
            return value
    raise ValueError(f"has values that are nested over {_MAX_DEPTH} deep")


def _parse_python(text: str) -> Any:
    syntax = _STRING.sub("'", text)
    if len(syntax) > _MAX_SYNTAX:
        raise MemoryError
    # A comment, a string prefix or a triple quote could hide syntax from that count.
    if re.search(r"#|[\w']'", syntax):
        raise ValueError
    # NumPy separates an array's items with spaces, and Python would join such strings into one.
    source = _VALUE_END.sub(lambda end: end[0] + "," * bool(end["gap"]), text)
    with warnings.catch_warnings(action="ignore"):  # An invalid escape sequence warns.
        return _to_value(ast.parse(source, mode="eval").body)


def _to_value(node: ast.expr | None) -> Any:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_to_value, items))
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_to_value, keys), map(_to_value, values), strict=True))
        case ast.Call(func=name, args=[value]) if _NUMPY_WRAPPER.fullmatch(ast.unparse(name)):
            return _to_value(value)
        case ast.Name(id="nan"):
            return None
        case ast.Constant(value=str() | int() | float() | None as constant):
            return constant
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
    raise ValueError  # This includes the `...` with which NumPy abbreviates a long array.
