"""Finds the globals of a user's module that get a new value in each process, such as a timestamp.

A fingerprint covers the expression that computes such a global, and not its value. Otherwise every
resume would look like an edit of the code.
"""

import ast
import re
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

_PER_PROCESS_CALL = re.compile(
    r"(time\.)?(time|time_ns|monotonic|perf_counter)|time\.strftime|(\w+\.)?datetime\.(utc)?now"
    r"|(tempfile\.)?mkdtemp|(uuid\.)?uuid[14]|(os\.)?getpid"
)
_SIMPLE_TYPES = (str, int, float, PurePath, datetime, UUID)
"""A container or an object may be changed after its assignment, so its value is always hashed."""


def find_per_process_globals(namespace: Mapping[str, Any]) -> dict[str, ast.expr]:
    """Map each such global in a module's `namespace` to its expression. Empty without a file."""
    try:
        found = _find_assignments(Path(namespace["__file__"]).read_bytes())
    except (KeyError, TypeError, OSError, SyntaxError, ValueError):
        return {}
    return {k: x for k, x in found.items() if issubclass(type(namespace.get(k)), _SIMPLE_TYPES)}


def names_in(expression: ast.expr) -> set[str]:
    """Return the variables that an expression reads."""
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}


@lru_cache(maxsize=256)
def _find_assignments(source: bytes) -> dict[str, ast.expr]:
    """Find the globals that are assigned once, from a per-process call or from another of them."""
    tree = ast.parse(source)
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    stores = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
    found: dict[str, ast.expr] = {}
    for statement in tree.body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if stores[name] == 1:
                calls = (ast.unparse(x.func) for x in ast.walk(value) if isinstance(x, ast.Call))
                if any(map(_PER_PROCESS_CALL.fullmatch, calls)) or names_in(value) & found.keys():
                    found[name] = value
    return found
