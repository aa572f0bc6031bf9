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
_FORMATTING_CALL = re.compile(
    r"str|int|round|(pathlib\.)?Path|os\.path\.join|.+\.(strftime|isoformat|timestamp|format)"
)
"""Any other call in an expression might read a file, and then only its value shows an edit."""
_SIMPLE_TYPES = (str, int, float, PurePath, datetime, UUID)
"""The types of globals that may be fingerprinted by their expression instead of their value.

Containers and other objects may be modified after assignment, so their values are always hashed.
"""


def find_per_process_globals(namespace: Mapping[str, Any]) -> dict[str, ast.expr]:
    """Map each global whose value differs between processes to the expression that computes it.

    `namespace` holds a module's globals. The result is empty if the module has no source file.
    """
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
    """Find the globals in `source` whose values differ between processes, with their expressions.

    Such a global is assigned only once. Its expression has a call such as `time.time()`, or reads
    another such global.
    """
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
                calls = {ast.unparse(x.func) for x in ast.walk(value) if isinstance(x, ast.Call)}
                per_process = set(filter(_PER_PROCESS_CALL.fullmatch, calls))
                only_formats = all(map(_FORMATTING_CALL.fullmatch, calls - per_process))
                if only_formats and (per_process or names_in(value) & found.keys()):
                    found[name] = value
    return found
