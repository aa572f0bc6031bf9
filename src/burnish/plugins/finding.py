"""Resolves a name in the config, such as `reward.py:score`, to a function or class.

A worker may not share this file system, so it imports from a `SourceBundle` that is sent to it.
"""

import hashlib
import importlib.abc
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from burnish.errors import UserError, did_you_mean, first_line

Plugin = Callable[..., Any]
"""A user's or built-in function, class or callable object."""
PassedObjects = Mapping[str, Plugin]
"""The objects that were passed from Python, keyed by the names that `name_object` gave them."""

_MAX_UNIMPORTED_BYTES = 2**20


class SourceFile(NamedTuple):
    """A Python file's original path and its contents."""

    file: str
    text: bytes


SourceBundle = dict[str, SourceFile]
"""Source files, keyed by module name or by the `file.py` path that the config gives."""

received_sources: SourceBundle = {}
"""The source files that were sent to this process."""
_modules_by_path: dict[Path, ModuleType] = {}
"""The module of each user's file that has been executed. A file runs only once, so an environment
and tools that are defined in the same file share its globals."""
_loaded_sources: SourceBundle = {}


class _AddedFolder(str):
    """Marks an entry of `sys.path` that this module added, so that it can be removed later."""


def find(name: str, key: str, given: PassedObjects, builtin: Mapping[str, str]) -> Plugin:
    """Load the callable `name`: an object in `given`, a built-in, `file.py:f` or `module:f`.

    `key` is the config key that holds `name`, for errors. `builtin` maps short names to
    `module:name`.
    """
    if name in given:
        return given[name]
    if name in builtin:
        return pkgutil.resolve_name(builtin[name])
    location, colon, attribute = name.rpartition(":")
    if not colon and not builtin:
        raise UserError(f"`{key}` is `{name}`, but should be file.py:name or module:name.")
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

    The next run in this process may need an edited version of a helper module, or a different
    module with the same name.
    """
    loaded = set(sys.modules)
    try:
        yield
    finally:
        _modules_by_path.clear()
        _loaded_sources.clear()
        added = [folder for folder in sys.path if isinstance(folder, _AddedFolder)]
        new_modules = set(sys.modules) - loaded if added else ()
        files = {name: _module_file(sys.modules[name]) for name in new_modules}
        sys.path[:] = [folder for folder in sys.path if not isinstance(folder, _AddedFolder)]
        for name, file in files.items():
            top = name.partition(".")[0]
            roots = [Path(folder, entry) for folder in added for entry in (top, f"{top}.py")]
            if top not in loaded and any(map(file.is_relative_to, roots)):
                del sys.modules[name]


def collect_user_sources() -> SourceBundle:
    """Read the user's imported source files, and the `.py` files beside them, to send to workers.

    A function may import one of those other files later, when it is called.
    """
    found: SourceBundle = {}
    loaded = {name: _module_file(module) for name, module in list(sys.modules.items())}
    for folder in {Path(entry) for entry in sys.path if isinstance(entry, _AddedFolder)}:
        for file in folder.glob("*.py"):
            is_readable = os.access(file, os.R_OK) and file.is_file()
            if is_readable and file.stat().st_size <= _MAX_UNIMPORTED_BYTES:
                found[file.stem] = SourceFile(str(file), file.read_bytes())
        for name, file in loaded.items():
            stem = folder.joinpath(*name.split("."))
            if str(file) in (f"{stem}.py", str(stem / "__init__.py")):
                found[name] = SourceFile(str(file), file.read_bytes() if file.is_file() else b"")
    return found | _loaded_sources


def receive(sources: SourceBundle) -> None:
    """Make the modules in `sources` importable in this process. Installed modules take priority."""
    if sources and not received_sources:
        sys.meta_path.append(_Importer())
    received_sources.update(sources)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that loads `received_sources`, the files that were sent to this worker."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in received_sources:
            return None
        package = received_sources[name].file.endswith("__init__.py")
        return importlib.util.spec_from_loader(name, self, is_package=package)

    def exec_module(self, module: ModuleType) -> None:
        module.__file__, text = received_sources[module.__name__]
        exec(compile(text, module.__file__, "exec", dont_inherit=True), vars(module))


def _import(location: str, key: str) -> ModuleType:
    """Import a file or module. The file's folder, or the working directory, joins `sys.path`."""
    path = Path(location).expanduser().absolute() if location.endswith(".py") else None
    if path and location in received_sources:
        path = Path(received_sources[location].file)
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


def _execute_file(path: Path, location: str) -> ModuleType:
    _loaded_sources[location] = received_sources.get(location) or SourceFile(
        str(path), path.read_bytes()
    )
    if path not in _modules_by_path:
        # Name the module by a hash of its path. The file's own name could clash with a library, as
        # math.py would, or with another of the user's files.
        module = ModuleType(f"_burnish_file_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        exec(compile(_loaded_sources[location].text, path, "exec", dont_inherit=True), vars(module))
        _modules_by_path[path] = module
    return _modules_by_path[path]


def _module_file(module: object) -> Path:
    """Return a module's file. For a namespace package, return where `__init__.py` would be."""
    names = getattr(module, "__dict__", {})
    if file := names.get("__file__"):
        return Path(file)
    folders = names.get("__path__") if names.get("__spec__") else None
    # The lookup fails if the parent package has been unloaded.
    with suppress(KeyError):
        return next((Path(folder, "__init__.py") for folder in folders or ()), Path())
    return Path()
