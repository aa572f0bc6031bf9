"""Finding the user's files that a config names, so that they can go with its job."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from burnish.config.load import SOURCE_KEYS, Settings
from burnish.errors import UserError

_MOST_BYTES = 95 * 2**20
"""Ray's dashboard takes 100 MiB."""
_TABLE = re.compile(r"\.(jsonl?|parquet|[ct]sv)(\.gz)?$")
_CODE_KEYS = ("env.name", "algorithm.estimator", "algorithm.loss", "algorithm.aggregation")


class Packer:
    """What is here, and not on the shared storage, is packed. Any other name is left as it is."""

    def __init__(self, storage: str) -> None:
        self._storage, self._bytes = storage, 0
        self.files: dict[str, bytes] = {}

    def pack(self, settings: Settings) -> Settings:
        """With the names that the files have in `files`."""
        for key in ("model.name", "algorithm.teacher"):
            if not settings[key] or not (folder := Path(settings[key]).expanduser()).exists():
                continue
            settings = settings | {key: str(folder.absolute())}
            if self._is_local(folder.absolute()):
                raise UserError(
                    f"`{key}` is a folder on this machine. Copy it into {self._storage}, and name "
                    "it there."
                )
        changes = {key: self._code(settings[key]) for key in _CODE_KEYS if settings[key]}
        changes |= {key: self._plugins(settings[key]) for key in ("reward", "env.tools")}
        changes |= {key: self._sources(settings[key]) for key in SOURCE_KEYS if settings[key]}
        return settings | changes | {"env.options": self._options(settings["env.options"])}

    def _sources(self, given: Any) -> Any:
        if isinstance(given, str):
            return self._data(given)
        return [
            x
            | {"path": self._data(x["path"]), "reward": x["reward"] and self._plugins(x["reward"])}
            for x in given
        ]

    def _plugins(self, given: Any) -> Any:
        if isinstance(given, str):
            return self._code(given)
        return [self._options(entry) | {"name": self._code(entry["name"])} for entry in given]

    def _options(self, options: dict[str, Any]) -> dict[str, Any]:
        """One may name a file, such as a schema. A program is taken to be on the nodes too."""
        return {
            key: self._add(Path(x))
            if key != "name" and self._is_file(x) and not os.access(x, os.X_OK)
            else x
            for key, x in options.items()
        }

    def _data(self, location: str) -> str:
        pattern = Path(location).expanduser()
        matches = glob.glob(str(pattern), recursive=True)  # noqa: PTH207
        found = [pattern] if self._is_file(str(pattern)) else list(map(Path, matches))
        if not (local := [path for path in found if self._is_file(str(path))]):
            elsewhere = pattern.is_absolute() or ":" in location or location.startswith("${")
            if not elsewhere and _TABLE.search(location):
                raise UserError(f"There is no file at {pattern.absolute()}.")
            return location
        fixed = next(p for p in pattern.parents if not glob.has_magic(str(p)) or p.is_dir())
        for path in local:
            self._add(path, fixed)
        return str(_place_of(fixed) / pattern.relative_to(fixed))

    def _code(self, name: str) -> str:
        place, _, attribute = name.rpartition(":")
        if place.endswith(".py"):
            file = Path(place).expanduser()
            if not file.is_absolute() and not file.is_file():
                raise UserError(f"There is no file at {file.absolute()}.")
            if not self._is_local(file):
                return name
            self._add_modules(file.parent)
            return f"{self._add(file)}:{attribute}"
        top = place.partition(".")[0]
        if top and (Path(f"{top}.py").is_file() or Path(top).is_dir()):
            self._add_modules(Path())
            for file in Path(top).rglob("*.py"):  # it need not be marked as a package
                self._add(file, Path())
        return name

    def _add_modules(self, folder: Path) -> None:
        for file in _modules(folder):
            self._add(file, folder)

    def _add(self, file: Path, root: Path | None = None) -> str:
        root = root or file.parent
        name = str(_place_of(root) / file.relative_to(root))
        if name not in self.files:
            self._bytes += file.stat().st_size
            if self._bytes > _MOST_BYTES:
                raise UserError(
                    f"With {file}, the job's files are over {_MOST_BYTES >> 20} MiB. Copy the "
                    f"large ones into {self._storage}, and name them there."
                )
            try:
                self.files[name] = file.read_bytes()
            except OSError as error:
                raise UserError(f"Cannot read {file}: {error.strerror}.") from None
        return name

    def _is_file(self, value: Any) -> bool:
        return isinstance(value, str) and os.path.isfile(value) and self._is_local(Path(value))  # noqa: PTH113

    def _is_local(self, path: Path) -> bool:
        return path.exists() and not path.is_relative_to(self._storage)


def _modules(folder: Path) -> Iterator[Path]:
    """What a script in `folder` could import: its neighbours, and the packages beside it."""
    yield from filter(Path.is_file, folder.glob("*.py"))
    for marker in folder.glob("*/__init__.py"):
        yield from filter(Path.is_file, marker.parent.rglob("*.py"))


def _place_of(folder: Path) -> PurePosixPath:
    """It is the same at each submission, so that a resumed run has the same names."""
    if not folder.is_absolute() and ".." not in folder.parts:
        return PurePosixPath(folder)
    return PurePosixPath("outside", hashlib.sha256(os.fsencode(folder)).hexdigest()[:8])
