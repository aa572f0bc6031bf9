"""Users' Python files, sent along to processes that may not share this one's disk."""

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

_LARGEST_UNUSED = 2**20


class SourceFile(NamedTuple):
    file: str
    text: bytes


SourceBundle = dict[str, SourceFile]
"""By the name of a module, or by the `file.py` that a config names."""

received: SourceBundle = {}


def modules_in(folders: Iterable[Path]) -> SourceBundle:
    """Those loaded from `folders`, and any other directly in one, which a call may yet import."""
    found: SourceBundle = {}
    loaded = {name: file_of(module) for name, module in list(sys.modules.items())}
    for folder in set(folders):
        for file in folder.glob("*.py"):
            if (
                os.access(file, os.R_OK)
                and file.is_file()
                and file.stat().st_size <= _LARGEST_UNUSED
            ):
                found[file.stem] = SourceFile(str(file), file.read_bytes())
        for name, file in loaded.items():
            home = folder.joinpath(*name.split("."))
            if str(file) in (f"{home}.py", str(home / "__init__.py")):
                found[name] = SourceFile(str(file), file.read_bytes() if file.is_file() else b"")
    return found


def file_of(module: object) -> Path:
    """For a package that is only a folder, where its file would be."""
    names = getattr(module, "__dict__", {})
    if file := names.get("__file__"):
        return Path(file)
    folders = names.get("__path__") if names.get("__spec__") else None
    with suppress(KeyError):  # its parent has been unloaded
        return next((Path(folder, "__init__.py") for folder in folders or ()), Path())
    return Path()


def receive(shipment: SourceBundle) -> None:
    """From now on, these can be imported here. What is installed comes first."""
    if shipment and not received:
        sys.meta_path.append(_Importer())
    received.update(shipment)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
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
