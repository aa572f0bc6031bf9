"""From a reward's name to its function."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from burnish.errors import UserError, did_you_mean, first_line
from burnish.rewards.maths.verdict import is_right as math

RewardFunction = Callable[..., Any]

_BUILTIN: dict[str, RewardFunction] = {"math": math}


class _RewardFolder(str):
    """An entry of `sys.path` that we added."""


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


@contextmanager
def forgetting_imports() -> Iterator[None]:
    """On leaving, forget the folders that rewards put on the import path, and the modules loaded
    from them. The next run in this process may have a mended helper, or another of that name."""
    loaded = set(sys.modules)
    try:
        yield
    finally:
        ours = [folder for folder in sys.path if isinstance(folder, _RewardFolder)]
        sys.path[:] = [folder for folder in sys.path if not isinstance(folder, _RewardFolder)]
        for name in set(sys.modules) - loaded:
            top = name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
            homes = [Path(folder, entry) for folder in ours for entry in (top, f"{top}.py")]
            if top not in loaded and any(map(file.is_relative_to, homes)):
                del sys.modules[name]


def _import(place: str) -> ModuleType:
    """The file's folder, or the current one, goes on the import path, as it would for a script."""
    path = Path(place).expanduser().absolute() if place.endswith(".py") else None
    if path and not path.is_file():
        raise UserError(f"`reward`: there is no file at {path}.")
    # Last, so that a neighbour called random.py or select.py breaks no library.
    sys.path.append(_RewardFolder(path.parent if path else Path.cwd()))
    importlib.invalidate_caches()
    try:
        return _run_file(path) if path else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"`reward`: importing {place} raised {type(error).__name__}: {first_line(error)}"
        ) from error


def _run_file(path: Path) -> ModuleType:
    # Under a name of its own: the file may be called math.py, or share a name with another.
    module = ModuleType(f"_burnish_reward_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
