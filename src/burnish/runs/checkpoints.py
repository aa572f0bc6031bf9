"""`checkpoints/`: saving, verifying, restoring and pruning."""

import logging
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from burnish.config.load import RUN_STAMP
from burnish.errors import LearnerLost, UserError, first_line
from burnish.runs.atomic import discard, publishing, set_aside
from burnish.runs.formats import by_step, read_stamped, step_name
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
    """Refuse a checkpoint whose files do not match their checksums."""
    if damage := find_damage(path / CHECKPOINT_MANIFEST):
        # A newer Burnish may have written it. Its run says so, or else its own manifest does.
        stamps = (path.parent.parent / RUN_STAMP, path / CHECKPOINT_MANIFEST)
        if stamp := next(filter(Path.is_file, stamps), None):
            read_stamped(stamp)
        raise UserError(
            f"The checkpoint {path} is damaged: {damage}. Put it back from a copy, or use another."
        )


class Checkpoints:
    """A run's checkpoints. Each appears under its name only when it is complete."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def latest(self) -> int:
        """The newest saved step. Step 0 needs no checkpoint: it is the initial model."""
        return max(by_step(self.folder), default=0)

    def path(self, step: int) -> Path:
        return self.folder / step_name(step)

    def newest_intact(self) -> int:
        """The newest step whose checkpoint matches its checksums. There must be a checkpoint."""
        *newer, oldest = reversed(by_step(self.folder))
        for step in newer:
            if not (damage := find_damage(self.path(step) / CHECKPOINT_MANIFEST)):
                return step
            log.warning(
                "The checkpoint %s is damaged, so it is skipped: %s.", self.path(step), damage
            )
        verify_checkpoint(self.path(oldest))
        return oldest

    def save(self, state: Checkpointable, step: int) -> PendingSave | None:
        """If the state is written in the background, the result waits for that, and publishes."""
        with ExitStack() as stack:
            partial = stack.enter_context(publishing(self.path(step)))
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
                f"The checkpoint {self.path(step)} cannot be loaded: {first_line(error)}. Put it "
                "back from a copy, or move it away to resume from the one before."
            ) from error

    def prune(self, keep_last: int, keep: Collection[int]) -> None:
        """Delete old checkpoints. Only files that a manifest lists are ever deleted."""
        found = (
            (step, path, manifest)
            for step, path in by_step(self.folder).items()
            if (manifest := read_manifest(path / CHECKPOINT_MANIFEST))
        )
        for step, path, manifest in list(found)[:-keep_last]:
            if step in keep:
                continue
            present, ours = set(list_files(path)), {*manifest.sha256, CHECKPOINT_MANIFEST}
            if present <= ours or path.is_symlink():
                discard(path)
                continue
            kept = set_aside(path, f"{path.name}-kept")
            for name in present & ours:
                (kept / name).unlink()
            log.info("The files that were added to %s are now in %s.", path, kept)
