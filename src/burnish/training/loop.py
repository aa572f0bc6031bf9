"""The one loop: gather, learn, evaluate, save.

A step is a function of the `State` and of its own number. So a checkpoint holds nothing else, and
a resumed run repeats the original bit for bit.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from burnish.errors import (
    BrokenPart,
    BrokenReward,
    BurnishError,
    Diverged,
    LearnerFailed,
    OutOfMemory,
)
from burnish.training.context import Trainer, TrainingContext
from burnish.training.divergence import check_evaluation, check_weights
from burnish.types import Metrics

log = logging.getLogger(__name__)

_MOST_SKIPPED_STEPS = 3

Kinds = type[BaseException] | tuple[type[BaseException], ...]


def run(job: TrainingContext, steps: Trainer, resumed: Metrics) -> None:
    """`resumed` holds the metrics of the step that the state is at."""
    try:
        _train(job, steps, resumed)
    except BaseException:
        with suppress(BurnishError):  # the first failure is the one to report
            job.folder.settle()
        raise
    job.folder.export(job.state)


def _train(job: TrainingContext, steps: Trainer, resumed: Metrics) -> None:
    metrics = _close_step(job, steps, resumed)  # its evaluation may be still to do
    for step in range(int(resumed["step"]) + 1, job.config.train.steps + 1):
        started = time.perf_counter()
        with _saved_on(BaseException, job, metrics), job.signals.stoppable():
            _check_progress(job)
            gathered = steps.gather(step)
        sampled = time.perf_counter()
        with _saved_on((OutOfMemory, BrokenPart), job, metrics):
            metrics = {"step": step} | steps.learn(gathered, step)
        ended = time.perf_counter()

        metrics["time/step"] = ended - started
        metrics["time/rollout"] = sampled - started
        metrics["time/update"] = ended - sampled
        metrics = _close_step(job, steps, metrics)


def _close_step(job: TrainingContext, steps: Trainer, metrics: Metrics) -> Metrics:
    """Evaluate, record, then save: a checkpoint's step always has its line of metrics."""
    step, train = int(metrics["step"]), job.config.train
    last = step == train.steps
    due = step == 0 or last or _every(train.eval_every, step)
    saving = last or _every(train.save_every, step)
    if step and (due or saving):  # an evaluated step is saved if it is the best
        with _saved_on(OutOfMemory, job, metrics):
            check_weights(job.state, step)
    if due and "time/eval" not in metrics:
        started = time.perf_counter()
        with _saved_on(BaseException, job, metrics), job.signals.stoppable():
            if scores := steps.evaluate(step):
                check_evaluation(scores, step)
                metrics = metrics | scores | {"time/eval": time.perf_counter() - started}
    job.folder.history.record(metrics)
    job.progress.report(metrics)
    for finding in job.watch.catch_up(job.folder.history.records):
        log.warning("%s", finding)
    job.folder.settle(wait=False)
    if saving or job.folder.is_best(step):
        _save(job, step)
    return metrics


@contextmanager
def _saved_on(kind: Kinds, job: TrainingContext, metrics: Metrics) -> Iterator[None]:
    """For work that, if it ends in `kind`, leaves the weights as the step of `metrics` did."""
    try:
        yield
    except kind as error:
        if (step := int(metrics["step"])) and not isinstance(error, Diverged | LearnerFailed):
            _check_weights_if_possible(job, step)
            job.folder.history.record(metrics)
            _save(job, step)
            job.folder.settle()
            if isinstance(error, BrokenReward | BrokenPart):
                job.folder.note_broken_reward()
            log.info("Stopped, with step %d saved. Start the same run again to resume.", step)
        raise


def _check_weights_if_possible(job: TrainingContext, step: int) -> None:
    """Whatever is stopping the run may also break the check, which must not prevent the save."""
    try:
        check_weights(job.state, step)
    except Diverged:
        raise
    except Exception as error:
        log.debug("The weights of step %d could not be checked: %s", step, error)


def _save(job: TrainingContext, step: int) -> None:
    job.progress.doing("saving")
    job.folder.save(job.state, step)


def _check_progress(job: TrainingContext) -> None:
    """One gradient that is not finite may be bad luck. A run of them will not mend itself."""
    recent = job.folder.history.records[-_MOST_SKIPPED_STEPS:]
    updates = job.config.train.minibatches * job.config.train.epochs
    if all(record.get("skipped_updates", 0) >= updates for record in recent):
        raise BurnishError(
            f"No gradient has been finite for {_MOST_SKIPPED_STEPS} steps; none reached the "
            "weights. Start a new run with a lower `train.lr`, or with model.dtype=float32."
        )


def _every(period: int | None, step: int) -> bool:
    return bool(period and step % period == 0)
