"""Manifests, which record the step and file checksums of a checkpoint or an exported model."""

import hashlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from pydantic import BaseModel, ValidationError

from burnish.errors import UserError
from burnish.runs import migrations
from burnish.runs.formats import parse_stamped, stamped

CHECKPOINT_MANIFEST, MODEL_MANIFEST = "checkpoint.json", "export.json"
_THREADS = 8


class Manifest(BaseModel):
    """The contents of `checkpoint.json` or `export.json`."""

    step: int
    sha256: dict[str, str | None]
    """Checksums by relative path. None for a file that was stored without a checksum."""

    @property
    def weights(self) -> dict[str, str | None]:
        """The checksums of an exported model's weight files."""
        return {name: x for name, x in self.sha256.items() if fnmatch(name, "model*.safetensors")}


def write_manifest(file: Path, step: int) -> None:
    """Write the manifest `file` for its folder. All other files there must be complete."""
    checksums = _checksums(file.parent, list_files(file.parent))
    file.write_text(stamped({"step": step, "sha256": checksums}), encoding="utf-8")


def read_manifest(file: Path) -> Manifest | None:
    """Read a manifest. None if it is missing or damaged."""
    try:
        return parse_manifest(file.read_bytes(), str(file), list_files(file.parent))
    except OSError:
        return None


def parse_manifest(data: bytes, origin: str, present: Collection[str]) -> Manifest | None:
    """Parse the manifest of a folder that contains the files `present`. None if it is damaged.

    A newer format counts as damage, since a newer Burnish would have upgraded `run.json` first.
    """
    try:
        return Manifest(**migrations.upgrade_manifest(parse_stamped(data, origin), present))
    except (UserError, ValidationError):
        return None


def find_damage(file: Path, only_weights: bool = False) -> str | None:
    """Check a folder against its manifest `file`. Returns the first fault, or None if intact."""
    if not (manifest := read_manifest(file)):
        return f"{file.name} is missing or unreadable"
    listed = manifest.weights if only_weights else manifest.sha256
    if missing := listed.keys() - list_files(file.parent):
        return f"{min(missing)} is missing"
    expected = {name: checksum for name, checksum in listed.items() if checksum}
    try:
        found = _checksums(file.parent, expected)
    except OSError as error:
        return f"a file cannot be read: {error.strerror}"
    wrong = (name for name in expected if found[name] != expected[name])
    return next((f"{name} does not match its checksum" for name in wrong), None)


def list_files(folder: Path) -> list[str]:
    """List the relative paths of all files under `folder`, sorted."""
    return sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    def checksum(name: str) -> str:
        with (folder / name).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    with ThreadPoolExecutor(_THREADS, "burnish-checksums") as threads:
        return dict(zip(names, threads.map(checksum, names), strict=True))
