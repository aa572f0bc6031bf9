"""How a run records a user's function or class, so that a resume can tell if it is the same."""

import hashlib
import inspect
from functools import partial
from types import CodeType
from typing import Any

from burnish.plugins.finding import Plugin

_METHODS = ("__call__", "reset", "step")


def name_object(function: Plugin) -> str:
    """A lambda has no name but its code. What a partial binds may be a secret, so is digested."""
    core = core_of(function)
    name = f"{core.__module__}:{core.__qualname__}"
    if isinstance(function, partial):
        name += f"<partial {_digest((function.args, function.keywords))}>"
    return name.replace("<lambda>", f"<lambda {code_digest(function)}>")


def code_digest(function: Plugin) -> str:
    """Changes with the function's own code, but not with its comments or its place in a file."""
    core = core_of(function)
    methods = filter(inspect.isfunction, (getattr(core, name, None) for name in _METHODS))
    parts: list[Any] = list(methods) if inspect.isclass(core) else [core]
    fields = ("__code__", "__defaults__", "__kwdefaults__")
    return _digest([getattr(part, name, None) for part in parts for name in fields])


def core_of(function: Any) -> Any:
    """The function inside partials and decorators, or the class of a callable object."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    return function if hasattr(function, "__qualname__") else type(function)


def _digest(value: Any) -> str:
    return hashlib.sha256(_essence(value).encode()).hexdigest()[:8]


def _essence(value: Any) -> str:
    """Like `repr`, but the same in every process: no address, and no order of a set."""
    if isinstance(value, CodeType):
        return _essence((value.co_code, value.co_names, value.co_varnames, value.co_consts))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_essence, value))}]"
    if isinstance(value, dict | set | frozenset):
        return repr(sorted(map(_essence, value.items() if isinstance(value, dict) else value)))
    return (
        ascii(value)
        if isinstance(value, str | bytes | int | float | None)
        else type(value).__name__
    )
