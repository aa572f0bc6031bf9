"""`checkpoints/`: a folder that is there at all is whole."""

from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from burnish.errors import LearnerLost, UserError, first_line
from burnish.runs.atomic import discard, publishing
from burnish.runs.formats import by_step, read_stamped, stamped, step_name
from burnish.types import Finishing, Restorable, Saved

STAMP = "checkpoint.json"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def latest(self) -> int:
        """The newest saved step. Step 0 needs no checkpoint: it is the initial model."""
        return max(by_step(self.folder), default=0)

    def save(self, state: Saved, step: int) -> Finishing | None:
        """If the state is written in the background, the result waits for that, and publishes."""
        if step <= self.latest:
            return None
        with ExitStack() as stack:
            partial = stack.enter_context(publishing(self.folder / step_name(step)))
            partial.mkdir()
            wait = state.save(partial)
            (partial / STAMP).write_text(stamped({"step": step}), encoding="utf-8")
            if wait is None:
                return None
            unpublished = stack.pop_all()

        def finish() -> None:
            with unpublished:
                wait()

        return finish

    def restore(self, state: Restorable, step: int) -> None:
        path = self.folder / step_name(step)
        if (path / STAMP).exists():
            read_stamped(path / STAMP)
        try:
            state.restore(path)
        except (MemoryError, LearnerLost):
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
