"""A run folder, held by one process."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from burnish.config.load import RUN_CONFIG, RUN_STAMP, dump_config
from burnish.config.schema import Config
from burnish.errors import BurnishError, UserError
from burnish.runs import identity
from burnish.runs.atomic import discard, publishing, sweep, write_text
from burnish.runs.checkpoints import Checkpoints
from burnish.runs.formats import CHECKPOINTS, EVALS, METRICS, MODEL, ROLLOUTS, by_step, step_name
from burnish.runs.history import History
from burnish.runs.mirror import Mirror
from burnish.runs.tables import Advantages, write_groups
from burnish.types import Finishing, Group, Metrics, Saved

log = logging.getLogger(__name__)

LOCK = ".lock"


@contextmanager
def open_folder(config: Config) -> Iterator["RunFolder"]:
    """The lock is the operating system's, so a killed process leaves none behind."""
    path = Path(config.run.dir or "").expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        held = FileLock(path / LOCK).acquire(blocking=False)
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
    """Opening one checks that `config` may continue what is there.

    Only `begin` changes it, apart from fetching what its mirror has more of.
    """

    def __init__(self, path: Path, config: Config) -> None:
        self.path = path
        self._config = config
        self._check_ownership()
        self.checkpoints = Checkpoints(path / CHECKPOINTS)
        self._mirror = self._open_mirror(config.run.mirror) if config.run.mirror else None
        self._saving: Future[None] | None = None
        self.history = History(path / METRICS)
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
        if self._mirror:
            self._mirror.claim()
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
        file = self.path / ROLLOUTS / f"{step_name(step)}.parquet"
        write_groups(file, groups, advantages, lagged=self._config.rollout.max_lag > 0)

    def write_evaluation(self, step: int, groups: Sequence[Group]) -> None:
        write_groups(self.path / EVALS / f"{step_name(step)}.parquet", groups)

    def note_broken_reward(self) -> None:
        identity.write_identity(
            self.path, replace(identity.read_identity(self.path), reward_broke=True)
        )

    def is_best(self, step: int) -> bool:
        return step in self.history.best_steps(self._config.train.keep_best)

    def save(self, state: Saved, step: int) -> None:
        """Workers' writing, and the mirror's, go on in the background until `settle`."""
        self.settle()
        finish = self.checkpoints.save(state, step)
        best = self.history.best_steps(self._config.train.keep_best)
        if finish or self._mirror:
            thread = ThreadPoolExecutor(1, "burnish-saving")
            self._saving = thread.submit(self._finish_saving, finish, step, best)
            thread.shutdown(wait=False)
        else:
            self._finish_saving(None, step, best)

    def settle(self, wait: bool = True) -> None:
        """Raise what went wrong with the last save, if that has ended."""
        if self._saving and (wait or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def export(self, state: Saved) -> None:
        self.settle()
        with publishing(self.path / MODEL) as partial:
            state.export(partial)
        if self._mirror:
            train = self._config.train
            best = self.history.best_steps(train.keep_best)
            self._mirror.push(self.checkpoints.latest, train.keep_last, best)  # if that failed
            self._mirror.push_model()

    def _finish_saving(self, finish: Finishing | None, step: int, best: list[int]) -> None:
        """Old checkpoints go only once the new one is whole."""
        if finish:
            finish()
        self.checkpoints.prune(self._config.train.keep_last, best)
        if self._mirror:
            try:
                self._mirror.push(step, self._config.train.keep_last, best)
            except BurnishError as error:
                log.warning("%s. Step %d is saved only in %s.", error, step, self.path)

    def _open_mirror(self, url: str) -> Mirror:
        """Neither side is overwritten with another run."""
        mirror = Mirror(url, self.path)
        if mirror.latest:
            theirs = mirror.identity()
            identity.check_config(url, theirs, self._config)
            if self.checkpoints.latest or (self.path / ROLLOUTS).exists():
                ours = identity.read_identity(self.path)
                identity.check_config(self.path, ours, self._config)
                if ours.inputs != theirs.inputs:
                    raise UserError(f"`run.mirror`: {url} holds a run of other data or weights.")
            if mirror.latest > self.checkpoints.latest:
                mirror.pull()
        return mirror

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
