"""Saves, verifies, restores and prunes the checkpoints in a run's `checkpoints/` folder.

Each checkpoint, like an exported model, has a manifest with its step and its files' checksums.
"""

import hashlib
import logging
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path

from pydantic import BaseModel, ValidationError

from burnish.config.load import RUN_FILE
from burnish.errors import LearnerLost, UserError, first_line
from burnish.protocols import Checkpointable, PendingSave, Restorable
from burnish.runs import migrations
from burnish.runs.atomic import atomic_output, discard, set_aside
from burnish.runs.formats import (
    CHECKPOINTS,
    list_by_step,
    parse_stamped,
    read_stamped,
    stamped,
    step_name,
)

log = logging.getLogger(__name__)

CHECKPOINT_MANIFEST, MODEL_MANIFEST = "checkpoint.json", "export.json"
_THREADS = 8


class Checkpoints:
    """A run's `checkpoints/` folder. A `step-N` folder appears only when it is complete."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def latest(self) -> int:
        """The newest saved step, or 0. Step 0 is the initial model, and needs no checkpoint."""
        return max(list_by_step(self.folder), default=0)

    def path(self, step: int) -> Path:
        return self.folder / step_name(step)

    def newest_intact(self) -> int:
        """Return the newest step whose checksums match. At least one checkpoint must exist."""
        *newer, oldest = reversed(list_by_step(self.folder))
        for step in newer:
            path = self.path(step)
            if not (damage := find_damage(path / CHECKPOINT_MANIFEST)):
                return step
            log.warning("The checkpoint %s is damaged, so it is skipped: %s.", path, damage)
        verify_checkpoint(self.path(oldest))
        return oldest

    def save(self, state: Checkpointable, step: int) -> PendingSave | None:
        """Write the checkpoint of `step` atomically.

        If `state` writes in the background, this returns a function that waits for the write and
        then completes the checkpoint. Otherwise it returns None.
        """
        with ExitStack() as stack:
            partial = stack.enter_context(atomic_output(self.path(step)))
            partial.mkdir()
            wait = state.save(partial)
            unpublished = stack.pop_all()

        def finish() -> None:
            with unpublished:
                if wait:
                    wait()
                write_manifest(partial / CHECKPOINT_MANIFEST, step)

        if wait:
            return finish
        finish()
        return None

    def restore(self, state: Restorable, step: int) -> None:
        """Load the checkpoint of `step` into `state`. The caller has verified its checksums."""
        try:
            state.restore(self.path(step))
        except (MemoryError, LearnerLost):
            raise
        except Exception as error:
            raise UserError(
                f"The checkpoint {self.path(step)} cannot be loaded: {first_line(error)}. Restore "
                "it from a backup, or move it away to resume from the previous checkpoint."
            ) from error

    def prune(self, keep_last: int, keep: Collection[int]) -> None:
        """Delete all checkpoints except the newest `keep_last` and the steps in `keep`.

        Files that the user added to a deleted checkpoint are kept in `step-N-kept/`.
        """
        found = [
            (step, path, manifest)
            for step, path in list_by_step(self.folder).items()
            if (manifest := read_manifest(path / CHECKPOINT_MANIFEST))
        ]
        for step, path, manifest in found[:-keep_last]:
            if step in keep:
                continue
            present, written = set(list_files(path)), {*manifest.sha256, CHECKPOINT_MANIFEST}
            if present <= written or path.is_symlink():
                discard(path)
                continue
            kept = set_aside(path, f"{path.name}-kept")
            for name in present & written:
                (kept / name).unlink()
            log.info("The files that were added to %s are now in %s.", path, kept)


class FileManifest(BaseModel):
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


def read_manifest(file: Path) -> FileManifest | None:
    """Read a manifest. None if it is missing or damaged."""
    try:
        return parse_manifest(file.read_bytes(), str(file), list_files(file.parent))
    except OSError:
        return None


def parse_manifest(data: bytes, origin: str, present: Collection[str]) -> FileManifest | None:
    """Parse a folder's manifest, or return None if it is damaged. `present` lists the files.

    A manifest in a newer format counts as damaged. If a newer Burnish had written it, the run's
    `run.json` would have that format too, and would already have been rejected.
    """
    try:
        return FileManifest(**migrations.upgrade_manifest(parse_stamped(data, origin), present))
    except (UserError, ValidationError):
        return None


def find_checkpoint(source: Path) -> tuple[Path, int]:
    """Return the run folder and the step of a checkpoint, after verifying it.

    If `source` is a run folder, it stands for its newest intact checkpoint.
    """
    run = source if (source / RUN_FILE).is_file() else source.parent.parent
    steps = list_by_step(run / CHECKPOINTS) if (run / RUN_FILE).is_file() else {}
    found = [step for step, path in steps.items() if source in (run, path)]
    if not found:
        kept = f" {run} has {', '.join(path.name for path in steps.values())}." if steps else ""
        problem = "is neither a run with a checkpoint, nor a checkpoint in a run"
        raise UserError(f"{source} {problem}.{kept}")
    if source == run:
        return run, Checkpoints(run / CHECKPOINTS).newest_intact()
    verify_checkpoint(source)
    return run, found[0]


def verify_checkpoint(path: Path) -> None:
    """Raise `UserError` if the checkpoint's files do not match their checksums."""
    if damage := find_damage(path / CHECKPOINT_MANIFEST):
        # A newer Burnish may have written it. If so, reading the format version of its run, or else
        # of its own manifest, raises a more helpful error.
        marker_files = (path.parent.parent / RUN_FILE, path / CHECKPOINT_MANIFEST)
        if marker_file := next(filter(Path.is_file, marker_files), None):
            read_stamped(marker_file)
        raise UserError(
            f"The checkpoint {path} is damaged: {damage}. Restore it from a backup, or use "
            "another checkpoint."
        )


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
