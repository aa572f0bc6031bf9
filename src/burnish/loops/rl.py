"""The one loop: sample, grade, update.

A step is a function of the weights, the optimizer's state and its own number. So a checkpoint
holds nothing else, and a resumed run repeats the original bit for bit.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from burnish.algorithms.advantages import group_advantages
from burnish.errors import BrokenReward, BurnishError, Diverged, OutOfMemory
from burnish.loops.evaluate import evaluate
from burnish.loops.job import Job
from burnish.loops.optimize import optimize
from burnish.telemetry.metrics import training_metrics
from burnish.types import Group, Metrics

log = logging.getLogger(__name__)

_MOST_SKIPPED_STEPS = 3


def run(job: Job, resumed: Metrics) -> None:
    """`resumed` holds the metrics of the step that the learner is at."""
    metrics = _close_step(job, resumed)  # its evaluation may be still to do
    for step in range(int(resumed["step"]) + 1, job.config.train.steps + 1):
        started = time.perf_counter()
        with _saved_on(BaseException, job, metrics), job.signals.stoppable():
            _check_progress(job)
            groups, asked = _roll_out(job, step)
        sampled = time.perf_counter()
        with _saved_on(OutOfMemory, job, metrics):
            metrics = (
                {"step": step}
                | training_metrics(groups, job.by_source)
                | optimize(job, groups, step)
            )
            metrics |= asked
        ended = time.perf_counter()

        metrics["time/step"] = ended - started
        metrics["time/rollout"] = sampled - started
        metrics["time/update"] = ended - sampled
        job.folder.write_rollouts(step, groups, [group_advantages(g.rewards) for g in groups])
        metrics = _close_step(job, metrics)
    job.folder.export(job.learner)


def _roll_out(job: Job, step: int) -> tuple[list[Group], Metrics]:
    job.progress.doing("sampling")
    questions, skipped = job.train.ask(step, job.config.rollout.prompts_per_step)
    groups = job.collector.collect(questions, job.sampling, stream=(job.config.run.seed, step))
    return groups, {"data/skipped": skipped} if skipped else {}


def _close_step(job: Job, metrics: Metrics) -> Metrics:
    """Evaluate, record, then save: a checkpoint's step always has its line of metrics."""
    step, train = int(metrics["step"]), job.config.train
    last = step == train.steps
    job.collector.sampler.load(job.learner.weights(), version=step)
    due = step == 0 or last or _every(train.eval_every, step)
    if job.val and due and "val/reward" not in metrics:
        with _saved_on(BaseException, job, metrics), job.signals.stoppable():
            metrics = metrics | evaluate(job, step)
    job.folder.history.record(metrics)
    job.progress.report(metrics)
    if last or _every(train.save_every, step) or job.folder.is_best(step):
        _save(job, step)
    return metrics


@contextmanager
def _saved_on(kind: type[BaseException], job: Job, metrics: Metrics) -> Iterator[None]:
    """For work that, if it ends in `kind`, leaves the weights as the step of `metrics` did."""
    try:
        yield
    except kind as error:
        if (step := int(metrics["step"])) and not isinstance(error, Diverged):
            job.folder.history.record(metrics)
            _save(job, step)
            if isinstance(error, BrokenReward):
                job.folder.note_broken_reward()
            log.info("Stopped, with step %d saved. Start the same run again to resume.", step)
        raise


def _save(job: Job, step: int) -> None:
    job.progress.doing("saving")
    job.folder.save(job.learner, step)


def _check_progress(job: Job) -> None:
    """One gradient that is not finite may be bad luck. A run of them will not mend itself."""
    train = job.config.train
    recent = job.folder.history.records[-_MOST_SKIPPED_STEPS:]
    if all(record.get("skipped_updates") == train.minibatches * train.epochs for record in recent):
        raise BurnishError(
            f"No gradient has been finite for {_MOST_SKIPPED_STEPS} steps; none reached the "
            "weights. Start a new run with a lower `train.lr`, or with model.dtype=float32."
        )


def _every(period: int | None, step: int) -> bool:
    return bool(period and step % period == 0)
