"""Resolves a name in the config, such as `reward.py:score`, to a function or class."""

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
from burnish.plugins.shipping import (
    SourceBundle,
    SourceFile,
    collect_sources,
    module_file,
    received,
)

Plugin = Callable[..., Any]
"""A user's or built-in function, class or callable object."""
PassedObjects = Mapping[str, Plugin]
"""The objects that were passed from Python, keyed by the names that `name_object` gave them."""


class _AddedFolder(str):
    """Marks an entry of `sys.path` that this module added, so that it can be removed later."""


def find(name: str, key: str, given: PassedObjects, builtin: Mapping[str, str]) -> Plugin:
    """Resolve `name`: an object in `given`, a built-in, `file.py:name`, or `module:name`.

    `key` is the config key that holds `name`, for errors. `builtin` maps short names to
    `module:name`.
    """
    if name in given:
        return given[name]
    if name in builtin:
        return pkgutil.resolve_name(builtin[name])
    location, colon, attribute = name.rpartition(":")
    if not colon:
        raise UserError(
            f"`{key}`: there is no built-in `{name}`. {did_you_mean(name, builtin)} Name your own "
            "as file.py:name."
        )
    if location == "__main__" or "<" in attribute:
        raise UserError(
            f"`{key}`: `{name}` was passed as a Python object. Pass it to `burnish.train` again, "
            "or put it in a file and name it as file.py:name."
        )
    module = _import(location, key)
    try:
        found = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        others = [other for other, value in vars(module).items() if callable(value)]
        hint = did_you_mean(attribute, others) if others else ""
        raise UserError(f"`{key}`: {location} has no `{attribute}`. {hint}") from None
    if not callable(found):
        raise UserError(f"`{key}`: `{name}` is not a function or a class.")
    return found


@contextmanager
def isolated_imports() -> Iterator[None]:
    """On exit, undo the changes that `find` made to `sys.path` and `sys.modules`.

    The next run in this process may import a fixed helper module, or another with the same name.
    """
    loaded = set(sys.modules)
    try:
        yield
    finally:
        _modules_by_path.clear()
        _loaded_sources.clear()
        added = [folder for folder in sys.path if isinstance(folder, _AddedFolder)]
        files = {
            name: module_file(sys.modules[name]) for name in set(sys.modules) - loaded if added
        }
        sys.path[:] = [folder for folder in sys.path if not isinstance(folder, _AddedFolder)]
        for name, file in files.items():
            top = name.partition(".")[0]
            roots = [Path(folder, entry) for folder in added for entry in (top, f"{top}.py")]
            if top not in loaded and any(map(file.is_relative_to, roots)):
                del sys.modules[name]


def shipment() -> SourceBundle:
    """Collect the user's source files that `find` has loaded, and their neighbors, for workers."""
    folders = [Path(folder) for folder in sys.path if isinstance(folder, _AddedFolder)]
    return collect_sources(folders) | _loaded_sources


def _import(location: str, key: str) -> ModuleType:
    """Import a file or module. The file's folder, or the working directory, joins `sys.path`."""
    path = Path(location).expanduser().absolute() if location.endswith(".py") else None
    if path and location in received:
        path = Path(received[location].file)
    elif path and not path.is_file():
        raise UserError(f"`{key}`: there is no file at {path}.")
    # Append it last, so that a neighboring random.py or select.py cannot shadow a library.
    sys.path.append(_AddedFolder(path.parent if path else Path.cwd()))
    importlib.invalidate_caches()
    try:
        return _execute_file(path, location) if path else importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"`{key}`: importing {location} raised {type(error).__name__}: {first_line(error)}"
        ) from error


_modules_by_path: dict[Path, ModuleType] = {}
"""Each file is executed once, so that an environment and a tool from it share its globals."""
_loaded_sources: SourceBundle = {}


def _execute_file(path: Path, location: str) -> ModuleType:
    _loaded_sources[location] = received.get(location) or SourceFile(str(path), path.read_bytes())
    if path not in _modules_by_path:
        # Use a unique module name, since the file may be called math.py, or have the same name as
        # another file.
        module = ModuleType(f"_burnish_file_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        exec(compile(_loaded_sources[location].text, path, "exec", dont_inherit=True), vars(module))
        _modules_by_path[path] = module
    return _modules_by_path[path]
