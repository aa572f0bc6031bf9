"""Finds the checkpoint to resume from, and moves damaged checkpoints aside."""

import logging
import shutil
from pathlib import Path
from typing import NamedTuple

from burnish.errors import UserError
from burnish.runs.atomic import atomic_output, unused_name, writing
from burnish.runs.formats import (
    CHECKPOINTS,
    DAMAGED,
    EVALS,
    METRICS,
    ROLLOUTS,
    list_by_step,
    step_name,
)
from burnish.runs.manifests import CHECKPOINT_MANIFEST, find_damage
from burnish.runs.mirror import Mirror
from burnish.runs.ownership import keep_edited_config

log = logging.getLogger(__name__)


class ResumePoint(NamedTuple):
    """The step that a run resumes from, and the damaged checkpoints that it skips."""

    step: int
    """The step of the newest intact checkpoint, or 0 if the run has saved none."""
    damaged: list[int]
    """The later steps whose checkpoints are damaged, newest first."""


def find_resume_point(run: Path, mirror: Mirror | None) -> ResumePoint:
    """Find the newest intact checkpoint. If only the mirror has it, it is fetched."""
    local = list_by_step(run / CHECKPOINTS)
    remote = mirror.steps() if mirror else []
    damaged: list[int] = []
    for step in sorted({*local, *remote}, reverse=True):
        if step in local:
            if not (damage := find_damage(local[step] / CHECKPOINT_MANIFEST)):
                return ResumePoint(step, damaged)
            log.warning("%s", problem := f"The checkpoint {local[step]} is damaged: {damage}.")
        if mirror and step in remote:
            try:
                _fetch(run, mirror, step, with_history=step > max(local, default=0))
                return ResumePoint(step, damaged)
            except _DamagedCopy as error:
                log.warning("%s", problem := str(error))
        damaged.append(step)
    if damaged:
        raise UserError(
            f"{problem} The run has no intact checkpoint, so it cannot be resumed, and nothing was "
            "deleted. Restore the checkpoint from a backup, or set `run.dir` to start another run."
        )
    return ResumePoint(0, [])


def quarantine(run: Path, point: ResumePoint) -> None:
    """Move the damaged checkpoints to `damaged/`, with the records of the steps to be redone."""
    folder = _new_quarantine(run, point.damaged[0])
    with writing(folder):
        if (run / METRICS).exists():
            shutil.copyfile(run / METRICS, folder / METRICS)
        for name, suffix in ((ROLLOUTS, ".parquet"), (EVALS, ".parquet"), (CHECKPOINTS, "")):
            for step, path in list_by_step(run / name, suffix).items():
                if step > point.step:
                    (folder / name).mkdir(exist_ok=True)
                    shutil.move(path, folder / name)
    log.warning(
        "The run falls back to step %d. The checkpoints, metrics and tables of later steps are "
        "kept in %s.",
        point.step,
        folder,
    )


class _DamagedCopy(UserError):
    """A checkpoint that was fetched from the mirror does not match its checksums."""


def _fetch(run: Path, mirror: Mirror, step: int, with_history: bool) -> None:
    """Download a checkpoint from the mirror, and verify it.

    The checkpoint gets its final name last, so a run never has a checkpoint without its metrics.
    """
    target = run / CHECKPOINTS / step_name(step)
    log.info("Fetching step %d from %s.", step, mirror.url)
    if with_history:
        keep_edited_config(run)
        mirror.pull_identity()
    with atomic_output(target) as partial:
        mirror.pull_checkpoint(step, partial)
        if damage := find_damage(partial / CHECKPOINT_MANIFEST):
            raise _DamagedCopy(
                f"The checkpoint of step {step} in {mirror.url} is damaged: {damage}."
            )
        if with_history:
            mirror.pull_history()
        if target.exists():
            folder = _new_quarantine(run, step) / CHECKPOINTS
            folder.mkdir()
            shutil.move(target, folder)
            log.warning("The mirror's copy replaces it. The damaged one is kept in %s.", folder)


def _new_quarantine(run: Path, step: int) -> Path:
    folder = run / DAMAGED / unused_name(step_name(step), lambda x: (run / DAMAGED / x).exists())
    with writing(folder):
        folder.mkdir(parents=True)
    return folder
