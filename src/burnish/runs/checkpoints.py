"""`checkpoints/`: a folder that is there at all is whole."""

from collections.abc import Collection
from pathlib import Path

from burnish.errors import UserError, first_line
from burnish.runs.atomic import discard, publishing
from burnish.runs.formats import by_step, read_stamped, stamped, step_name
from burnish.types import Restorable, Saved

_STAMP = "checkpoint.json"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def latest(self) -> int:
        """The newest saved step. Step 0 needs no checkpoint: it is the initial model."""
        return max(by_step(self.folder), default=0)

    def save(self, state: Saved, step: int) -> None:
        if step > self.latest:
            with publishing(self.folder / step_name(step)) as partial:
                partial.mkdir()
                state.save(partial)
                (partial / _STAMP).write_text(stamped({"step": step}), encoding="utf-8")

    def restore(self, state: Restorable, step: int) -> None:
        path = self.folder / step_name(step)
        if (path / _STAMP).exists():
            read_stamped(path / _STAMP)
        try:
            state.restore(path)
        except MemoryError:
            raise
        except Exception as error:
            raise UserError(
                f"The checkpoint {path} cannot be loaded: {first_line(error)}. Put it back from a "
                "copy, or move it away to resume from the one before."
            ) from error

    def prune(self, keep_last: int, keep: Collection[int]) -> None:
        for step, path in list(by_step(self.folder).items())[:-keep_last]:
            if step not in keep:
                discard(path)
