"""A run folder, held by one process."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from burnish.config.load import RUN_CONFIG, RUN_STAMP, dump_config
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.runs import identity
from burnish.runs.atomic import discard, publishing, sweep, write_text
from burnish.runs.checkpoints import Checkpoints
from burnish.runs.formats import by_step, step_name
from burnish.runs.history import History
from burnish.runs.tables import Advantages, write_groups
from burnish.types import Group, Metrics, Saved

log = logging.getLogger(__name__)

METRICS, ROLLOUTS, EVALS, CHECKPOINTS, MODEL = (
    "metrics.jsonl",
    "rollouts",
    "evals",
    "checkpoints",
    "model",
)


@contextmanager
def open_folder(config: Config) -> Iterator["RunFolder"]:
    """The lock is the operating system's, so a killed process leaves none behind."""
    path = Path(config.run.dir or "").expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        held = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"{path} is in use by another process. Stop that one, or set `run.dir` to start "
            "another run."
        ) from None
    except OSError as error:
        raise UserError(f"`run.dir`: cannot use {path} as a folder: {error.strerror}.") from None
    with held:
        yield RunFolder(path, config)


class RunFolder:
    """Opening one checks that `config` may continue what is there. Only `begin` changes it."""

    def __init__(self, path: Path, config: Config) -> None:
        self.path = path
        self._config = config
        self._check_ownership()
        self.history = History(path / METRICS)
        self.checkpoints = Checkpoints(path / CHECKPOINTS)
        saved = self.checkpoints.latest
        # A start that never finished a step binds nothing: it is free to try other settings.
        trained = saved or any(record["step"] for record in self.history.records)
        self._stored = identity.read_identity(path) if trained else None
        if self._stored:
            identity.check_config(path, self._stored, config)
        if config.train.steps < saved:
            raise UserError(
                f"`train.steps` is {config.train.steps}, but {path} is already at step {saved}. "
                "Raise it, or set `run.dir` to start another run."
            )
        if not saved and (path / MODEL).exists() and trained:
            raise UserError(
                f"{path} holds a trained model but no checkpoints, so it cannot be resumed. Set "
                "`run.dir` to start another run."
            )

    def begin(self, current: identity.Identity, state: Saved) -> Metrics:
        """Go back to the newest checkpoint, in `state` and on disk. Returns its metrics."""
        step = self.checkpoints.latest
        finished = step == self._config.train.steps and (self.path / MODEL).exists()
        if self._stored:
            identity.check_contents(self.path, self._stored, current, finished)
        if step:
            self.checkpoints.restore(state, step)
            if finished:
                log.warning("%s has done its %d steps, so nothing is trained.", self.path, step)
            else:
                log.info("Resuming %s after step %d.", self.path, step)
        identity.write_identity(self.path, current)
        write_text(self.path / RUN_CONFIG, dump_config(self._config))
        if not step and (self.path / MODEL).exists():
            discard(self.path / MODEL)  # the initial model, from a run of no steps
        kept = step or -1  # with no checkpoint, the first evaluation is done again too
        self.history.keep_until(kept)
        for name in ("", ROLLOUTS, EVALS, CHECKPOINTS):
            sweep(self.path / name)
        for name in (ROLLOUTS, EVALS):
            for later, file in by_step(self.path / name, ".parquet").items():
                if later > kept:
                    file.unlink()
        return next((r for r in self.history.records if r["step"] == step), {"step": step})

    def write_rollouts(self, step: int, groups: Sequence[Group], advantages: Advantages) -> None:
        write_groups(self.path / ROLLOUTS / f"{step_name(step)}.parquet", groups, advantages)

    def write_evaluation(self, step: int, groups: Sequence[Group]) -> None:
        write_groups(self.path / EVALS / f"{step_name(step)}.parquet", groups)

    def note_broken_reward(self) -> None:
        identity.write_identity(
            self.path, replace(identity.read_identity(self.path), reward_broke=True)
        )

    def is_best(self, step: int) -> bool:
        return step in self.history.best_steps(self._config.train.keep_best)

    def save(self, state: Saved, step: int) -> None:
        """Old checkpoints go only once the new one is whole."""
        self.checkpoints.save(state, step)
        train = self._config.train
        self.checkpoints.prune(train.keep_last, self.history.best_steps(train.keep_best))

    def export(self, state: Saved) -> None:
        with publishing(self.path / MODEL) as partial:
            state.export(partial)

    def _check_ownership(self) -> None:
        if (self.path / RUN_STAMP).exists():
            identity.read_identity(self.path)
            return
        names = (RUN_CONFIG, METRICS, ROLLOUTS, EVALS, CHECKPOINTS, MODEL)
        if taken := [name for name in names if (self.path / name).exists()]:
            raise UserError(
                f"`run.dir`: {self.path} is not a Burnish run, and a run would overwrite its "
                f"{taken[0]}. Choose another folder."
            )
