"""`RunFolder`: the training loop's interface to everything that a run stores."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from burnish.config.load import RUN_CONFIG, RUN_FILE, format_config_tree
from burnish.config.schema import Config
from burnish.errors import BurnishError, UserError
from burnish.protocols import Checkpointable, PendingSave
from burnish.runs import checkpoints, identity, migrations, recovery, status
from burnish.runs.atomic import atomic_output, scratch, write_text
from burnish.runs.checkpoints import MODEL_MANIFEST, Checkpoints
from burnish.runs.code_changes import UserCode, update_code_changes
from burnish.runs.formats import (
    CHECKPOINTS,
    EVALS,
    IMAGES,
    METRICS,
    MODEL,
    ROLLOUTS,
    STOPPED,
    step_name,
)
from burnish.runs.history import History
from burnish.runs.identity import Fork, Identity, changed_inputs
from burnish.runs.mirror import Mirror, find_loaded_models
from burnish.runs.tables import Advantages, write_groups
from burnish.types import Group, Metrics

log = logging.getLogger(__name__)

_LOCK_WAIT_SECONDS = 0.5
"""How long to wait for the folder's lock. A report holds it briefly to see if the run is alive."""


class RunFolder:
    """An open run folder. It saves checkpoints, metrics, rollouts and the final model.

    Creating one checks that `config` may continue the stored run, and finds the step to resume
    from. The caller must have run `check_ownership`. Nothing in the folder changes before `begin`,
    except that a checkpoint may be fetched from the mirror.
    """

    def __init__(self, path: Path, config: Config, mirror_token: bytes = b"") -> None:
        self.path, self._config = path, config
        if local_identity := _trained_identity(path):
            identity.check_config(path, local_identity, config)
        url = config.run.mirror or ""
        loaded_models = find_loaded_models(config.model)
        self._mirror = Mirror(url, path, loaded_models, mirror_token) if url else None
        mirror_identity = self._mirror.trained_identity() if self._mirror else None
        if mirror_identity:
            identity.check_config(url, mirror_identity, config)
            if local_identity and changed_inputs(local_identity.inputs, mirror_identity.inputs):
                raise UserError(f"`run.mirror`: {url} holds a run of other data or weights.")
        self.checkpoints = Checkpoints(path / CHECKPOINTS)
        mirror_is_ahead = self._mirror and self._mirror.latest > self.checkpoints.latest
        self._stored = mirror_identity if mirror_is_ahead else local_identity
        self.resume_point = recovery.find_resume_point(path, self._mirror)
        self.fork = self._stored.fork if self._stored else None
        self.history = History(path / METRICS, self.fork.step if self.fork else 0)
        self._saving: Future[None] | None = None
        self._unrecorded: Identity | None = None
        self._has_final_model = False

        saved = self.resume_point.step
        if config.train.steps < saved:
            raise UserError(
                f"`train.steps` is {config.train.steps}, but {path} is already at step {saved}. "
                "Raise it, or set `run.dir` to start another run."
            )
        if not saved and local_identity and (path / MODEL).exists():
            raise UserError(
                f"{path} holds a trained model but no checkpoints, so it cannot be resumed. Set "
                "`run.dir` to start another run."
            )
        if not saved and mirror_identity and self._mirror and self._mirror.has_model:
            raise UserError(
                f"`run.mirror`: {url} holds a trained model but no checkpoints, so it cannot be "
                "resumed. Choose another place."
            )
        if not saved and mirror_identity and mirror_identity.fork:
            raise UserError(
                f"`run.mirror`: {url} holds a fork with no checkpoint, so it cannot be resumed. "
                "Choose another place."
            )
        if self._stored and self._stored.reward_broke and not self._has_work_left():
            # No work is left, so replacement code would never run. Do not record it as having
            # trained the model.
            self._stored = self._stored.model_copy(update={"reward_broke": False})
            identity.check_config(path, self._stored, config)

    @property
    def last_step(self) -> int:
        """The step at which the run ends: `train.steps`, unless a callback has stopped it."""
        stopped = (int(record["step"]) for record in self.history.records[-1:] if STOPPED in record)
        return next(stopped, self._config.train.steps)

    def reopen(self) -> "RunFolder":
        """Reopen the folder after a learner restart. Raises if another command owns the mirror."""
        return RunFolder(self.path, self._config, self._mirror.token if self._mirror else b"")

    def check_inputs(self, current: Identity, code: UserCode) -> None:
        """Raise `UserError` if the data has changed, or if the code of a finished run has changed.

        This check can run before any model is loaded.
        """
        if self._stored:
            identity.check_inputs(self.path, self._stored, current)
            if self._is_finished and not self._stored.reward_broke:
                identity.check_code(self.path, self._stored, current, code.by_name, finished=True)

    def begin_fork(
        self, current: Identity, fork: Fork, records: list[Metrics], state: Checkpointable
    ) -> Metrics:
        """Start a new fork from its parent's `records` and `state`. Returns the last record.

        The state is saved at once, so that the fork no longer needs its parent.
        """
        self.fork = fork
        self.begin(current, UserCode({}, frozenset()), state)
        self.history.first_step = fork.step
        self.history.rewrite(records)
        self.save(state, fork.step)
        return records[-1]

    def begin(self, current: Identity, code: UserCode, state: Checkpointable) -> Metrics:
        """Load the last checkpoint into `state`, and drop the records of later steps.

        Returns the metrics of the checkpoint's step. `code` holds the functions and classes whose
        fingerprints are in `current`.
        """
        step, current = self.resume_point.step, current.model_copy(update={"fork": self.fork})
        finished = step == self.last_step
        recorded = self._check_contents(self._stored, current, code) if self._stored else current
        if step:
            self.checkpoints.restore(state, step)
            if finished and step < self._config.train.steps:
                notice = (
                    "A callback stopped %s at step %d, so nothing is trained. To train on, %s. "
                    "A fork inherits the callbacks, unless you add callbacks=null."
                )
                log.warning(notice, self.path, step, "start a new run with `run.fork_from`")
            elif finished and (self.path / MODEL).exists():
                log.warning("%s has done its %d steps, so nothing is trained.", self.path, step)
            else:
                log.info("Resuming %s after step %d.", self.path, step)

        self._has_final_model = finished and self._holds_final_model(current, state)
        if not self._has_final_model:
            recovery.set_model_aside(self.path)
        if recorded:
            self._record(recorded)
        status.record_start(self.path)
        if self._mirror:
            self._mirror.prepare_for_resume(step, finished)
        if self.resume_point.damaged:
            recovery.quarantine(self.path, self.resume_point)
        # Without a checkpoint, the evaluation at step 0 is repeated too.
        last_kept = step or -1
        last = max([step, *(int(record["step"]) for record in self.history.records)])
        recovery.drop_later_tables(self.path, last_kept, last)
        self.history.keep_until(last_kept)
        recovery.clean_leftovers(self.path)
        return next((r for r in self.history.records if r["step"] == step), {"step": step})

    def write_rollouts(self, step: int, groups: Sequence[Group], advantages: Advantages) -> None:
        file = self.path / ROLLOUTS / f"{step_name(step)}.parquet"
        write_groups(file, groups, advantages, self._config.rollout.max_lag > 0, self.path / IMAGES)

    def write_evaluation(self, step: int, groups: Sequence[Group]) -> None:
        file = self.path / EVALS / f"{step_name(step)}.parquet"
        write_groups(file, groups, image_folder=self.path / IMAGES)

    def record_code_failure(self) -> None:
        """Record that the user's code stopped the run, so that a resume may replace that code."""
        stored = identity.read_identity(self.path)
        identity.write_identity(self.path, stored.model_copy(update={"reward_broke": True}))

    def is_best(self, step: int) -> bool:
        """Whether `step` is among the `train.keep_best` steps with the best validation score."""
        return step in self._best_steps()

    def save(self, state: Checkpointable, step: int) -> None:
        """Save a checkpoint, prune old ones, and update the mirror.

        Writes by workers and uploads to the mirror continue in the background until
        `finish_save`.
        """
        self.finish_save()
        finish = None
        if step > self.checkpoints.latest:
            self._record_changed_code()
            finish = self.checkpoints.save(state, step)
        if finish or self._mirror:
            thread = ThreadPoolExecutor(1, "burnish-saving")
            self._saving = thread.submit(self._finish_saving, finish, step, self._best_steps())
            thread.shutdown(wait=False)
        else:
            self._finish_saving(None, step, self._best_steps())

    def finish_save(self, block: bool = True) -> None:
        """Wait for the background save, and raise its error if it failed.

        With `block=False`, a save that is still running is left alone.
        """
        if self._saving and (block or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def export(self, state: Checkpointable) -> None:
        """Export the final model to `model/` if it is not there yet, and update the mirror."""
        self.finish_save()
        self._record_changed_code()
        if not self._has_final_model:
            recovery.set_model_aside(self.path)
            with atomic_output(self.path / MODEL) as partial:
                state.export(partial)
                checkpoints.write_manifest(partial / MODEL_MANIFEST, self.last_step)
        if self._mirror:
            keep_last = self._config.train.keep_last
            # This repeats the last upload if it failed, and otherwise does nothing.
            self._mirror.push(self.checkpoints.latest, keep_last, self._best_steps())
            self._mirror.push_model()

    @property
    def _is_finished(self) -> bool:
        return self.last_step in (self.resume_point.step, *self.resume_point.damaged)

    def _best_steps(self) -> list[int]:
        return self.history.best_steps_by_code(self._config.train.keep_best)

    def _finish_saving(self, finish: PendingSave | None, step: int, best: list[int]) -> None:
        """Complete the new checkpoint, and only then prune the old ones and update the mirror."""
        if finish:
            finish()
        self.checkpoints.prune(self._config.train.keep_last, best)
        if self._mirror:
            try:
                self._mirror.push(step, self._config.train.keep_last, best)
            except BurnishError as error:
                log.warning("%s. Step %d is saved only in %s.", error, step, self.path)

    def _has_work_left(self) -> bool:
        """Whether a step, the final evaluation or a callback may still have to run."""
        steps = self.last_step
        if self._config.callbacks.by_event and not (self.path / MODEL).exists():
            return True
        evaluated = [x["step"] for x in self.history.own_records if "time/eval" in x]
        # A run that has held-out tasks evaluates them before it trains.
        return self.resume_point.step < steps or (bool(evaluated) and steps not in evaluated)

    def _check_contents(
        self, stored: Identity, current: Identity, code: UserCode
    ) -> Identity | None:
        """Check for changed data, models and code. Returns the `run.json` to write now, if any.

        The new code's fingerprints are written only after that code has trained a checkpoint.
        Otherwise, a run that is restarted with more steps and stops at once would attribute the old
        weights to the new code. The step at which the code changed is written at once, so that a
        report on the live run shows it.
        """
        identity.check_inputs(self.path, stored, current)
        changed = identity.check_code(self.path, stored, current, code.by_name, self._is_finished)
        settings = identity.changed_settings(stored, self._config) if stored.reward_broke else []
        step = self.resume_point.step
        is_evaluated = any(x["step"] == step and "time/eval" in x for x in self.history.records)
        self.history.code_changes = update_code_changes(
            stored, current, code, changed, settings, step, is_evaluated
        )
        changes = {"code_changes": self.history.code_changes}
        current = current.model_copy(update=changes)
        # Settings that name new code are, like its fingerprints, written only after a checkpoint.
        if settings:
            identity.write_identity(self.path, stored.model_copy(update=changes))
            self._unrecorded = current
            return None
        if not changed:
            return current
        self._unrecorded = current
        fingerprints = {name: stored.code_fingerprints[name] for name in changed}
        values = {name: stored.value_digests.get(name, {}) for name in changed}
        earlier = {
            "code_fingerprints": current.code_fingerprints | fingerprints,
            "value_digests": current.value_digests | values,
            "reward_broke": stored.reward_broke,
        }
        return current.model_copy(update=earlier)

    def _record(self, recorded: Identity) -> None:
        """Write `run.json` and `config.yaml`."""
        recovery.keep_edited_config(self.path)
        identity.write_identity(self.path, recorded)
        write_text(self.path / RUN_CONFIG, format_config_tree(recorded.settings))

    def _record_changed_code(self) -> None:
        if self._unrecorded:
            self._record(self._unrecorded)
            self._unrecorded = None

    def _holds_final_model(self, current: Identity, state: Checkpointable) -> bool:
        """Whether `model/` has the last step's weights. The user may have edited its other files.

        `state` must be at that step. If the weights match and there is no manifest, one is written.
        """
        step, model = self.last_step, self.path / MODEL
        if not model.is_dir():
            return False
        # A run of zero steps may be restarted with another model.
        if not step:
            before = identity.read_identity(self.path)
            other_inputs = changed_inputs(before.inputs, current.inputs)
            if other_inputs or identity.changed_settings(before, self._config):
                return False
        file = model / MODEL_MANIFEST
        if manifest := checkpoints.read_manifest(file):
            return manifest.step == step and not checkpoints.find_damage(file, only_weights=True)
        if file.exists():
            return False
        with scratch(model) as fresh_export:
            state.export(fresh_export)
            if same := migrations.has_same_weights(model, fresh_export):
                checkpoints.write_manifest(file, step)
        return same


def identity_to_resume(config: Config) -> Identity | None:
    """Read the `run.json` of the run that `config` would resume, from its folder or its mirror.

    This takes no lock and changes nothing, so it can be called before the data is read.
    """
    path = config.run.path
    if config.run.mirror:
        mirror = Mirror(config.run.mirror, path)
        if mirror.latest > Checkpoints(path / CHECKPOINTS).latest:
            return mirror.trained_identity()
    return _trained_identity(path)


@contextmanager
def open_folder(config: Config) -> Iterator[RunFolder]:
    """Create or open the run folder, and lock it. On exit, record how the run ended.

    The operating system holds the lock, so a killed process does not leave a stale one.
    """
    path = config.run.path
    try:
        path.mkdir(parents=True, exist_ok=True)
        recovery.check_ownership(path)
        lock = FileLock(path / recovery.LOCK).acquire(timeout=_LOCK_WAIT_SECONDS)
    except Timeout:
        raise UserError(
            f"{path} is in use by another process. Stop that one, or set `run.dir` to start "
            "another run."
        ) from None
    except OSError as error:
        raise UserError(f"`run.dir`: cannot use {path} as a folder: {error.strerror}.") from None
    with lock, status.recording_end(path):
        yield RunFolder(path, config)


def _trained_identity(path: Path) -> Identity | None:
    """Read a folder's `run.json`, or return None if the run has not trained a step yet.

    A run that has not trained may be restarted with any settings.
    """
    if not (path / RUN_FILE).is_file():
        return None
    stored = identity.read_identity(path)
    trained = (
        Checkpoints(path / CHECKPOINTS).latest
        or (stored.steps and (path / MODEL).exists())
        # A fork that has saved nothing yet must start from its parent again.
        or (not stored.fork and any(x["step"] for x in History(path / METRICS).records))
    )
    return stored if trained else None
