"""Sends the user's Python files to worker processes that may not share this file system."""

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_MAX_UNIMPORTED_BYTES = 2**20


class SourceFile(NamedTuple):
    """A Python file's original path and its contents."""

    file: str
    text: bytes


SourceBundle = dict[str, SourceFile]
"""Source files, keyed by module name or by the `file.py` path that the config gives."""

received: SourceBundle = {}
"""The source files that were sent to this process."""


def collect_sources(folders: Iterable[Path]) -> SourceBundle:
    """Read the modules that were imported from `folders`, and any others directly inside them.

    A function may import those others later, when it is called.
    """
    found: SourceBundle = {}
    loaded = {name: module_file(module) for name, module in list(sys.modules.items())}
    for folder in set(folders):
        for file in folder.glob("*.py"):
            if (
                os.access(file, os.R_OK)
                and file.is_file()
                and file.stat().st_size <= _MAX_UNIMPORTED_BYTES
            ):
                found[file.stem] = SourceFile(str(file), file.read_bytes())
        for name, file in loaded.items():
            stem = folder.joinpath(*name.split("."))
            if str(file) in (f"{stem}.py", str(stem / "__init__.py")):
                found[name] = SourceFile(str(file), file.read_bytes() if file.is_file() else b"")
    return found


def module_file(module: object) -> Path:
    """Return a module's file. For a namespace package, return where `__init__.py` would be."""
    names = getattr(module, "__dict__", {})
    if file := names.get("__file__"):
        return Path(file)
    folders = names.get("__path__") if names.get("__spec__") else None
    # The lookup fails if the parent package has been unloaded.
    with suppress(KeyError):
        return next((Path(folder, "__init__.py") for folder in folders or ()), Path())
    return Path()


def receive(sources: SourceBundle) -> None:
    """Make the modules in `sources` importable in this process. Installed modules take priority."""
    if sources and not received:
        sys.meta_path.append(_Importer())
    received.update(sources)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports modules from `received`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in received:
            return None
        package = received[name].file.endswith("__init__.py")
        return importlib.util.spec_from_loader(name, self, is_package=package)

    def exec_module(self, module: ModuleType) -> None:
        module.__file__, text = received[module.__name__]
        exec(compile(text, module.__file__, "exec", dont_inherit=True), vars(module))
