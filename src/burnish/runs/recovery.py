"""Prepares a run folder for a start or a resume, without losing a checkpoint or a user's file.

It finds the checkpoint to resume from, and moves aside whatever the run would otherwise overwrite.
"""

import logging
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from burnish.config.load import RUN_CONFIG, RUN_FILE, format_config_tree
from burnish.errors import UserError
from burnish.runs import atomic, formats
from burnish.runs.checkpoints import CHECKPOINT_MANIFEST, MODEL_MANIFEST, find_damage, read_manifest
from burnish.runs.formats import CHECKPOINTS, DAMAGED, EVALS, METRICS, MODEL, ROLLOUTS, step_name
from burnish.runs.identity import read_identity
from burnish.runs.mirror import Mirror

log = logging.getLogger(__name__)

LOCK = ".lock"
_CONTENTS = (RUN_CONFIG, METRICS, formats.STATUS, ROLLOUTS, EVALS, CHECKPOINTS, MODEL)
_CONTENTS_PATTERN = "|".join(map(re.escape, _CONTENTS))


class ResumePoint(NamedTuple):
    """The step that a run resumes from, and the damaged checkpoints that it skips."""

    step: int
    """The step of the newest intact checkpoint, or 0 if the run has saved none."""
    damaged: list[int]
    """The later steps whose checkpoints are damaged, newest first."""


class _DamagedCopy(UserError):
    """A checkpoint that was fetched from the mirror does not match its checksums."""


def check_ownership(run: Path) -> None:
    """Reject a folder that is not a Burnish run but has files that a run would overwrite."""
    if (run / RUN_FILE).exists():
        read_identity(run)
        return
    taken = [run / name for name in _CONTENTS if os.path.lexists(run / name)]
    taken += atomic.find_leftovers(run, _CONTENTS_PATTERN)
    # Taking the lock would truncate a user's file of that name.
    if (run / LOCK).is_file() and (run / LOCK).stat().st_size:
        taken.append(run / LOCK)
    if taken:
        raise UserError(
            f"`run.dir`: {run} is not a Burnish run, and a run would overwrite its "
            f"{taken[0].name}. Choose another folder."
        )


def find_resume_point(run: Path, mirror: Mirror | None) -> ResumePoint:
    """Find the newest intact checkpoint. If only the mirror has it, it is fetched."""
    local = formats.list_by_step(run / CHECKPOINTS)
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
    with atomic.writing(folder):
        if (run / METRICS).exists():
            shutil.copyfile(run / METRICS, folder / METRICS)
        for name, suffix in ((ROLLOUTS, ".parquet"), (EVALS, ".parquet"), (CHECKPOINTS, "")):
            for step, path in formats.list_by_step(run / name, suffix).items():
                if step > point.step:
                    (folder / name).mkdir(exist_ok=True)
                    shutil.move(path, folder / name)
    kept = f"The checkpoints, metrics and tables of later steps are kept in {folder}."
    log.warning("The run falls back to step %d. %s", point.step, kept)


def keep_edited_config(run: Path) -> None:
    """Rename `config.yaml` if the user has edited it, since starting a run rewrites that file."""
    file = run / RUN_CONFIG
    if not file.is_file():
        return
    if file.read_bytes() != format_config_tree(read_identity(run).settings).encode():
        kept = atomic.set_aside(file, f"{RUN_CONFIG}.edited")
        log.info("The edited %s is kept as %s.", file, kept.name)


def set_model_aside(run: Path) -> None:
    """Rename an outdated `model/`, to make room for a new export.

    It is not deleted, since it may be the only copy of those weights, and may hold a user's files.
    """
    if os.path.lexists(run / MODEL):
        manifest = read_manifest(run / MODEL / MODEL_MANIFEST)
        name = formats.earlier_model_name(manifest.step if manifest else None)
        kept = atomic.set_aside(run / MODEL, name)
        log.info("The earlier model is now in %s. Delete it if you do not need it.", kept)


def drop_later_tables(run: Path, kept: int, recorded: int) -> None:
    """Delete the rollout and evaluation tables after step `kept`, since those steps are redone.

    `recorded` is the last step with metrics. A step writes its tables before its metrics, so the
    run's own tables reach at most step `recorded + 1`. This run did not write any later table, so
    such a table is renamed and not deleted.
    """
    for name in (ROLLOUTS, EVALS):
        for step, file in formats.list_by_step(run / name, ".parquet").items():
            if step > recorded + 1 or not file.is_file():
                log.warning("%s is not this run's. It is renamed to end in .kept.", file)
                atomic.set_aside(file, f"{file.name}.kept")
            elif step > kept:
                file.unlink()


def clean_leftovers(run: Path) -> None:
    """Delete what a killed process left half written or half deleted."""
    patterns = {".": _CONTENTS_PATTERN, CHECKPOINTS: formats.STEP_PATTERN}
    tables = dict.fromkeys((ROLLOUTS, EVALS), formats.TABLE_PATTERN)
    for name, pattern in (patterns | tables).items():
        for path in atomic.find_leftovers(run / name, pattern):
            atomic.delete(path)


def _fetch(run: Path, mirror: Mirror, step: int, with_history: bool) -> None:
    """Download a checkpoint from the mirror, and verify it.

    With `with_history`, the run's settings, metrics and tables are downloaded too. The checkpoint
    is renamed into place last, so that a run never has a checkpoint without its metrics.
    """
    target = run / CHECKPOINTS / step_name(step)
    log.info("Fetching step %d from %s.", step, mirror.url)
    if with_history:
        keep_edited_config(run)
        mirror.download(RUN_FILE)
        mirror.download(RUN_CONFIG)
    with atomic.atomic_output(target) as partial:
        mirror.pull_checkpoint(step, partial)
        if damage := find_damage(partial / CHECKPOINT_MANIFEST):
            name = f"The checkpoint of step {step} in {mirror.url}"
            raise _DamagedCopy(f"{name} is damaged: {damage}.")
        if with_history:
            mirror.pull_history()
        if target.exists():
            folder = _new_quarantine(run, step) / CHECKPOINTS
            folder.mkdir()
            shutil.move(target, folder)
            log.warning("The mirror's copy replaces it. The damaged one is kept in %s.", folder)


def _new_quarantine(run: Path, step: int) -> Path:
    folder = run / atomic.unused_name(f"{DAMAGED}/{step_name(step)}", lambda x: (run / x).exists())
    with atomic.writing(folder):
        folder.mkdir(parents=True)
    return folder
