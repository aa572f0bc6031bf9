"""Tells a run's files from the user's, so that a run never deletes or overwrites the user's."""

import logging
import os
import re
from pathlib import Path

from burnish.config.load import RUN_CONFIG, RUN_STAMP
from burnish.config.syntax import format_yaml
from burnish.errors import UserError
from burnish.runs.atomic import delete_leftovers, find_leftovers, set_aside
from burnish.runs.formats import (
    CHECKPOINTS,
    EVALS,
    METRICS,
    MODEL,
    ROLLOUTS,
    STEP_PATTERN,
    earlier_model_name,
    list_by_step,
)
from burnish.runs.identity import read_identity
from burnish.runs.manifests import MODEL_MANIFEST, read_manifest

log = logging.getLogger(__name__)

LOCK = ".lock"
_CONTENTS = (RUN_CONFIG, METRICS, ROLLOUTS, EVALS, CHECKPOINTS, MODEL)
_CONTENTS_PATTERN = "|".join(map(re.escape, _CONTENTS))


def check_ownership(run: Path) -> None:
    """Reject a folder that is not a Burnish run but has files that a run would overwrite."""
    if (run / RUN_STAMP).exists():
        read_identity(run)
        return
    taken = [run / name for name in _CONTENTS if os.path.lexists(run / name)]
    taken += find_leftovers(run, _CONTENTS_PATTERN)
    # Taking the lock would truncate a user's file of that name.
    if (run / LOCK).is_file() and (run / LOCK).stat().st_size:
        taken.append(run / LOCK)
    if taken:
        raise UserError(
            f"`run.dir`: {run} is not a Burnish run, and a run would overwrite its "
            f"{taken[0].name}. Choose another folder."
        )


def keep_edited_config(run: Path) -> None:
    """Rename `config.yaml` if the user has edited it, since starting a run rewrites that file."""
    file = run / RUN_CONFIG
    if file.is_file() and file.read_bytes() != format_yaml(read_identity(run).settings).encode():
        log.info("The edited %s is kept as %s.", file, set_aside(file, f"{RUN_CONFIG}.edited").name)


def set_model_aside(run: Path) -> None:
    """Rename `model/`. It may be the only copy of those weights, and may hold a user's files."""
    if os.path.lexists(run / MODEL):
        manifest = read_manifest(run / MODEL / MODEL_MANIFEST)
        kept = set_aside(run / MODEL, earlier_model_name(manifest.step if manifest else None))
        log.info("The earlier model is now in %s. Delete it if you do not need it.", kept)


def drop_later_tables(run: Path, kept: int, recorded: int) -> None:
    """Delete the rollout and evaluation tables after step `kept`, since those steps are redone.

    A step writes its tables before its metrics, so the run's own tables reach at most one step past
    `recorded`, the last step with metrics. A later table is someone else's, and is only renamed.
    """
    for name in (ROLLOUTS, EVALS):
        for step, file in list_by_step(run / name, ".parquet").items():
            if step > recorded + 1 or not file.is_file():
                log.warning("%s is not this run's. It is renamed to end in .kept.", file)
                set_aside(file, f"{file.name}.kept")
            elif step > kept:
                file.unlink()


def clean_leftovers(run: Path) -> None:
    """Delete what a killed process left half written or half deleted."""
    delete_leftovers(run, _CONTENTS_PATTERN)
    delete_leftovers(run / CHECKPOINTS, STEP_PATTERN)
    for name in (ROLLOUTS, EVALS):
        delete_leftovers(run / name, rf"{STEP_PATTERN}\.parquet")
