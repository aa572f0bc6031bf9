"""From a name in the config to the function or class that it stands for."""

import hashlib
import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from burnish.errors import UserError, did_you_mean, first_line
from burnish.plugins.shipping import SourceBundle, SourceFile, file_of, modules_in, received

Plugin = Callable[..., Any]
Given = Mapping[str, Plugin]
"""The objects that were passed from Python, by the names that `name_object` gave them."""


class _AddedFolder(str):
    """An entry of `sys.path` that we added."""


def find(name: str, key: str, given: Given, builtin: Mapping[str, str]) -> Plugin:
    """`key` is the setting that holds `name`. `builtin` maps short names to `module:name`."""
    if name in given:
        return given[name]
    if name in builtin:
        return pkgutil.resolve_name(builtin[name])
    place, colon, attribute = name.rpartition(":")
    if not colon:
        raise UserError(
            f"`{key}`: there is no built-in `{name}`. {did_you_mean(name, builtin)} Name your own "
            "as file.py:name."
        )
    if place == "__main__" or "<" in attribute:
        raise UserError(
            f"`{key}`: `{name}` was passed as a Python object. Pass it to `burnish.train` again, "
            "or put it in a file and name it as file.py:name."
        )
    module = _import(place, key)
    try:
        found = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        others = [other for other, value in vars(module).items() if callable(value)]
        hint = did_you_mean(attribute, others) if others else ""
        raise UserError(f"`{key}`: {place} has no `{attribute}`. {hint}") from None
    if not callable(found):
        raise UserError(f"`{key}`: `{name}` is not a function or a class.")
    return found


@contextmanager
def forgetting_imports() -> Iterator[None]:
    """On leaving, forget the folders that `find` put on the import path, and the modules loaded
    from them. The next run in this process may have a mended helper, or another of that name."""
    loaded = set(sys.modules)
    try:
        yield
    finally:
        _run.clear()
        _read.clear()
        ours = [folder for folder in sys.path if isinstance(folder, _AddedFolder)]
        files = {name: file_of(sys.modules[name]) for name in set(sys.modules) - loaded if ours}
        sys.path[:] = [folder for folder in sys.path if not isinstance(folder, _AddedFolder)]
        for name, file in files.items():
            top = name.partition(".")[0]
            homes = [Path(folder, entry) for folder in ours for entry in (top, f"{top}.py")]
            if top not in loaded and any(map(file.is_relative_to, homes)):
                del sys.modules[name]


def shipment() -> SourceBundle:
    """All that `find` has loaded of users' code, with what lies beside it."""
    folders = [Path(folder) for folder in sys.path if isinstance(folder, _AddedFolder)]
    return modules_in(folders) | _read


def _import(place: str, key: str) -> ModuleType:
    """The file's folder, or the current one, goes on the import path, as it would for a script."""
    path = Path(place).expanduser().absolute() if place.endswith(".py") else None
    if path and place in received:
        path = Path(received[place].file)
    elif path and not path.is_file():
        raise UserError(f"`{key}`: there is no file at {path}.")
    # Last, so that a neighbour called random.py or select.py breaks no library.
    sys.path.append(_AddedFolder(path.parent if path else Path.cwd()))
    importlib.invalidate_caches()
    try:
        return _run_file(path, place) if path else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"`{key}`: importing {place} raised {type(error).__name__}: {first_line(error)}"
        ) from error


_run: dict[Path, ModuleType] = {}
"""So that an environment and a tool from one file share its globals."""
_read: SourceBundle = {}


def _run_file(path: Path, place: str) -> ModuleType:
    _read[place] = received.get(place) or SourceFile(str(path), path.read_bytes())
    if path not in _run:
        # Under a name of its own: the file may be called math.py, or share a name with another.
        module = ModuleType(f"_burnish_file_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        exec(compile(_read[place].text, path, "exec", dont_inherit=True), vars(module))
        _run[path] = module
    return _run[path]
