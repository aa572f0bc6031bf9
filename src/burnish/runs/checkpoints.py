"""Saves, verifies, restores and prunes the checkpoints in a run's `checkpoints/` folder."""

import logging
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from burnish.config.load import RUN_STAMP
from burnish.errors import LearnerLost, UserError, first_line
from burnish.runs.atomic import atomic_output, discard, set_aside
from burnish.runs.formats import list_by_step, read_stamped, step_name
from burnish.runs.manifests import (
    CHECKPOINT_MANIFEST,
    find_damage,
    list_files,
    read_manifest,
    write_manifest,
)
from burnish.types import Checkpointable, PendingSave, Restorable

log = logging.getLogger(__name__)


def verify_checkpoint(path: Path) -> None:
    """Raise `UserError` if the checkpoint's files do not match their checksums."""
    if damage := find_damage(path / CHECKPOINT_MANIFEST):
        # A newer Burnish may have written it. If so, reading the format version of its run, or else
        # of its own manifest, raises a more helpful error.
        stamps = (path.parent.parent / RUN_STAMP, path / CHECKPOINT_MANIFEST)
        if stamp := next(filter(Path.is_file, stamps), None):
            read_stamped(stamp)
        raise UserError(
            f"The checkpoint {path} is damaged: {damage}. Restore it from a backup, or use "
            "another checkpoint."
        )


class Checkpoints:
    """A run's checkpoints. Each appears under its name only when it is complete."""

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
            if not (damage := find_damage(self.path(step) / CHECKPOINT_MANIFEST)):
                return step
            log.warning(
                "The checkpoint %s is damaged, so it is skipped: %s.", self.path(step), damage
            )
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
        """Load a checkpoint that the caller has verified."""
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
        """Delete old checkpoints. Only files that a manifest lists are ever deleted."""
        found = (
            (step, path, manifest)
            for step, path in list_by_step(self.folder).items()
            if (manifest := read_manifest(path / CHECKPOINT_MANIFEST))
        )
        for step, path, manifest in list(found)[:-keep_last]:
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
