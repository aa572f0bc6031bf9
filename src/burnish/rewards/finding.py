"""From a reward's name to its function, and from a function to a name."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial, reduce
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from burnish.errors import UserError, did_you_mean, first_line
from burnish.rewards.math import math

RewardFunction = Callable[..., Any]

_BUILTIN: dict[str, RewardFunction] = {"math": math}


def find_reward(name: str, given: Mapping[str, RewardFunction]) -> RewardFunction:
    """`given` holds the functions that were passed from Python, by `name_reward`'s names."""
    if known := given.get(name) or _BUILTIN.get(name):
        return known
    place, colon, attribute = name.rpartition(":")
    if not colon:
        raise UserError(
            f"`reward`: there is no built-in reward `{name}`. {did_you_mean(name, _BUILTIN)} "
            "Name your own as file.py:function."
        )
    if place == "__main__" or "<" in attribute:
        raise UserError(
            f"`reward`: `{name}` was passed as a Python object. Pass it to `burnish.train` again, "
            "or put it in a file and name it as file.py:function."
        )
    module = _import(place)
    try:
        function = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        functions = [key for key, value in vars(module).items() if callable(value)]
        hint = did_you_mean(attribute, functions) if functions else ""
        raise UserError(f"`reward`: {place} has no function `{attribute}`. {hint}") from None
    if not callable(function):
        raise UserError(f"`reward`: `{name}` is not a function.")
    return function


def name_reward(function: RewardFunction) -> str:
    """How `config.yaml` records a function. A lambda has no name but its code.

    What a partial binds may be a secret, so it goes by a digest too.
    """
    core = _unwrap(function)
    name = f"{core.__module__}:{core.__qualname__}"
    if isinstance(function, partial):
        bound = (*enumerate(function.args), *function.keywords.items())
        simple = [f"{key}={v!r}" for key, v in bound if isinstance(v, str | int | float | None)]
        name += f"<partial {_digest(repr(simple))}>"
    return name.replace("<lambda>", f"<lambda {code_digest(function)}>")


def code_digest(function: RewardFunction) -> str:
    """Changes with the function's own code, but not with its comments or its place in a file."""
    core = _unwrap(function)
    code = getattr(core.__call__ if inspect.isclass(core) else core, "__code__", None)
    return _digest(_essence(code))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def _unwrap(function: Any) -> Any:
    """The function inside partials and decorators, or the class of a callable object."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    return function if hasattr(function, "__qualname__") else type(function)


def _essence(value: Any) -> str:
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [_essence(c) for c in value.co_consts]))
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _import(place: str) -> ModuleType:
    """The file's folder, or the current one, goes on the import path, as it would for a script."""
    path = Path(place).expanduser().absolute() if place.endswith(".py") else None
    if path and not path.is_file():
        raise UserError(f"`reward`: there is no file at {path}.")
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return _run_file(path) if path else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"`reward`: importing {place} raised {type(error).__name__}: {first_line(error)}"
        ) from error


def _run_file(path: Path) -> ModuleType:
    # Under a name of its own: the file may be called math.py, or share a name with another.
    module = ModuleType(f"_burnish_reward_{_digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
