"""The training loop that all algorithms share: collect a batch, update, evaluate, save.

A step depends only on the `TrainState` and the step number. A checkpoint therefore holds nothing
else, and a resumed run repeats the original (docs/concepts/runs.md says when that is bit for bit).
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from burnish.config.schema import TrainConfig
from burnish.errors import (
    BrokenComponent,
    BrokenReward,
    BurnishError,
    Diverged,
    LearnerFailed,
    OutOfMemory,
)
from burnish.rewards.builtin import find_reward_range
from burnish.runs.formats import MODEL, STOPPED
from burnish.telemetry.diagnoses import DiagnosisTracker
from burnish.training.context import Trainer, TrainingContext, TrainState
from burnish.types import Metrics, Trajectory

log = logging.getLogger(__name__)

_MAX_SKIPPED_STEPS = 3
_MAX_WEIGHT = 2.0**64
"""The magnitude at which a weight counts as diverged. The square of such a value overflows float32
in a norm layer."""
_PROBE = Trajectory.from_tokens((1,), tuple(range(2, 10)))

_ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]


def run(context: TrainingContext, trainer: Trainer, resumed: Metrics) -> None:
    """Train to the last step, then export the model.

    `resumed` holds the metrics of the step that the state was restored to (step 0 in a new run).
    """
    try:
        _Loop(context, trainer).train(resumed)
    except BaseException:
        with suppress(BurnishError):  # An error in saving must not hide the original error.
            context.folder.finish_save()
        raise
    context.folder.export(context.state)


class _Loop:
    """Runs the steps, and decides when to check, evaluate and save their results."""

    def __init__(self, context: TrainingContext, trainer: Trainer) -> None:
        self._context, self._trainer, self._folder = context, trainer, context.folder
        config, earlier = context.config, context.folder.history.earlier_records
        self._diagnoses = DiagnosisTracker(config, find_reward_range(config), earlier)
        # If `model/` exists, the run has finished, and its weights were already checked.
        finished = (context.folder.path / MODEL).exists()
        self._checked_step = context.folder.last_step if finished else 0

    def train(self, resumed: Metrics) -> None:
        metrics = self._finish_step(resumed)  # It may still need its evaluation and callbacks.
        while (step := int(metrics["step"]) + 1) <= self._folder.last_step:
            started = time.perf_counter()
            with self._save_on_error(BaseException, metrics), self._context.signals.stoppable():
                self._check_skipped_steps()
                batch = self._trainer.collect_batch(step)
            collected = time.perf_counter()
            with self._save_on_error((OutOfMemory, BrokenComponent), metrics):
                metrics = {"step": step} | self._trainer.update(batch, step)
            ended = time.perf_counter()

            metrics["time/step"] = ended - started
            metrics["time/rollout"] = collected - started
            metrics["time/update"] = ended - collected
            metrics = self._finish_step(metrics)

    def _finish_step(self, metrics: Metrics) -> Metrics:
        """End a training step: evaluate if due, record its metrics, and save a checkpoint if due.

        Recording comes before saving, so that a checkpoint's step always has its line of metrics.
        After a resume, the metrics show which of this work has been done already.
        """
        if "time/step" in metrics:
            metrics = self._run_callbacks("on_step_end", metrics)
        step, train = int(metrics["step"]), self._context.config.train
        last = step == train.steps or STOPPED in metrics
        evaluating = (
            step == self._folder.history.first_step or last or _is_due(train.eval_every, step)
        )
        saving = last or _is_due(train.save_every, step)
        if evaluating or saving:  # An evaluated step is also saved if it has the best score.
            with self._save_on_error(OutOfMemory, metrics):
                self._check_weights_once(step)
        if evaluating and "time/eval" not in metrics:
            started = time.perf_counter()
            with self._save_on_error(BaseException, metrics), self._context.signals.stoppable():
                if scores := self._trainer.evaluate(step):
                    if step and not math.isfinite(scores.get("val/loss", 0.0)):
                        raise _divergence_error(step, "the held-out loss is no longer finite")
                    metrics = metrics | scores | {"time/eval": time.perf_counter() - started}
        if "time/eval" in metrics:
            metrics = self._run_callbacks("on_evaluate", metrics)
        self._folder.history.record(metrics)
        self._context.progress.report(metrics)
        for finding in self._diagnoses.catch_up(self._folder.history.comparable_records):
            log.warning("%s", finding)
        self._folder.finish_save(block=False)
        if saving or STOPPED in metrics or self._folder.is_best(step):
            self._save(step)
        # A step that was resumed already has a checkpoint, and may still need `on_save`.
        elif not self._folder.checkpoints.path(step).exists():
            return metrics
        return self._run_save_callbacks(metrics) if "time/step" in metrics else metrics

    def _run_callbacks(self, event: str, metrics: Metrics) -> Metrics:
        """Call the callbacks of `event`, unless they have already run for this step.

        Returns `metrics`, plus any metrics that the callbacks added.
        """
        if not self._context.callbacks.are_due(event, metrics):
            return metrics
        with self._save_on_error(BaseException, metrics), self._context.signals.stoppable():
            added = self._context.callbacks.call(event, metrics, self._folder)
        if STOPPED in added and metrics["step"] == self._folder.history.first_step:
            raise BurnishError(
                "A callback stopped the run before its first step, so no model is saved."
            )
        if STOPPED in added:
            log.info("A callback has stopped the run at step %d.", metrics["step"])
        return metrics | added

    def _run_save_callbacks(self, before: Metrics) -> Metrics:
        """Wait until the step's checkpoint is complete, and then call the `on_save` callbacks."""
        if not self._context.callbacks.are_due("on_save", before):
            return before
        self._folder.finish_save()
        metrics = self._run_callbacks("on_save", before)
        self._folder.history.record(metrics)
        added = {name: value for name, value in metrics.items() if name not in before}
        self._context.progress.report({"step": metrics["step"], **added})
        # A stop makes this the last step, which is always evaluated.
        return self._finish_step(metrics) if STOPPED in added else metrics

    @contextmanager
    def _save_on_error(self, types: _ExceptionTypes, metrics: Metrics) -> Iterator[None]:
        """Save a checkpoint of the step of `metrics` if the block raises one of `types`.

        Use it only around work that leaves the weights unchanged when it raises such an error.
        """
        try:
            yield
        except types as error:
            if (step := int(metrics["step"])) and not isinstance(error, Diverged | LearnerFailed):
                try:
                    self._check_weights_once(step)
                except Diverged:
                    raise
                except Exception as failure:
                    # The error that stops the run may also break the check. Save anyway.
                    log.debug("The weights of step %d could not be checked: %s", step, failure)
                self._folder.history.record(metrics)
                self._save(step)
                self._folder.finish_save()
                if isinstance(error, BrokenReward | BrokenComponent):
                    self._folder.record_code_failure()
                log.info("Stopped, with step %d saved. Start the same run again to resume.", step)
            raise

    def _check_weights_once(self, step: int) -> None:
        if step > self._checked_step:
            check_weights(self._context.state, step)
            self._checked_step = step

    def _save(self, step: int) -> None:
        self._context.progress.set_phase("saving")
        self._folder.save(self._context.state, step)

    def _check_skipped_steps(self) -> None:
        """Stop the run if a model skipped all its updates in the last `_MAX_SKIPPED_STEPS` steps.

        An update is skipped if its gradient is NaN or infinite. That may happen once by chance, but
        not in several consecutive steps.
        """
        recent = self._folder.history.own_records[1:][-_MAX_SKIPPED_STEPS:]
        train = self._context.config.train
        stalled = Counter(section for x in recent for section in _find_stalled_models(x, train))
        for section, steps in stalled.items():
            if steps == _MAX_SKIPPED_STEPS:
                whose = " of the critic" * (section == "critic")
                raise BurnishError(
                    f"No gradient{whose} has been finite for {steps} steps (NaN or inf), so every "
                    f"update was skipped. Start a new run with a lower `{section}.lr`, or with "
                    "model.dtype=float32."
                )


def _find_stalled_models(metrics: Metrics, train: TrainConfig) -> list[str]:
    """Return the config section of each model whose updates in this step were all skipped."""
    # Dynamic sampling may keep too few groups to fill every minibatch.
    minibatches = min(train.minibatches, metrics.get("sampling/kept") or train.minibatches)
    by_critic = metrics.get("critic/skipped_updates", 0)
    skipped = {"train": metrics.get("skipped_updates", 0) - by_critic, "critic": by_critic}
    return [section for section, count in skipped.items() if count >= minibatches * train.epochs]


def check_weights(state: TrainState, step: int) -> None:
    """Raise `Diverged` unless the policy and any critic give finite outputs on a few tokens.

    This runs before weights are saved or exported. Sampling also detects logits that are not
    finite, but nothing samples after the last update, or at all in an offline algorithm.
    """
    learners = ("model", "train", state.policy), ("critic", "critic", state.critic)
    for name, section, learner in learners:
        if not learner:
            continue
        if not (largest := learner.largest_weight()) < _MAX_WEIGHT:
            problem = f"too large for float32 arithmetic (up to {largest:.2g})"
            problem = problem if math.isfinite(largest) else "no longer finite"
            raise _divergence_error(step, f"the {name}'s weights are {problem}", section)
        if not all(column.isfinite().all() for column in learner.score([_PROBE])[0]):
            raise _divergence_error(step, f"the {name}'s outputs are no longer finite", section)


def _divergence_error(step: int, problem: str, section: str = "train") -> Diverged:
    return Diverged(
        f"Training diverged: after step {step}, {problem}. That step is not saved. Start a new "
        f"run with a lower `{section}.lr`."
    )


def _is_due(period: int | None, step: int) -> bool:
    return bool(period and step % period == 0)
