"""How a run records a reward function, so that a later start can tell if it is the same."""

import hashlib
import inspect
from functools import partial
from types import CodeType
from typing import Any

from burnish.rewards.finding import RewardFunction


def name_reward(function: RewardFunction) -> str:
    """A lambda has no name but its code. What a partial binds may be a secret, so is digested."""
    core = _unwrap(function)
    name = f"{core.__module__}:{core.__qualname__}"
    if isinstance(function, partial):
        name += f"<partial {_digest((function.args, function.keywords))}>"
    return name.replace("<lambda>", f"<lambda {code_digest(function)}>")


def code_digest(function: RewardFunction) -> str:
    """Changes with the function's own code, but not with its comments or its place in a file."""
    core = _unwrap(function)
    core = core.__call__ if inspect.isclass(core) else core
    return _digest(
        [getattr(core, name, None) for name in ("__code__", "__defaults__", "__kwdefaults__")]
    )


def _unwrap(function: Any) -> Any:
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
