"""Which files in a run folder are the run's, so that it never deletes or overwrites a user's."""

import logging
import os
import re
from pathlib import Path

from burnish.config.load import RUN_CONFIG, RUN_STAMP
from burnish.config.syntax import format_yaml
from burnish.errors import UserError
from burnish.runs.atomic import leftovers, set_aside, sweep
from burnish.runs.formats import (
    CHECKPOINTS,
    EVALS,
    METRICS,
    MODEL,
    ROLLOUTS,
    STEP_PATTERN,
    by_step,
    earlier_model_name,
)
from burnish.runs.identity import read_identity
from burnish.runs.manifests import MODEL_MANIFEST, read_manifest

log = logging.getLogger(__name__)

LOCK = ".lock"
_CONTENTS = (RUN_CONFIG, METRICS, ROLLOUTS, EVALS, CHECKPOINTS, MODEL)
_CONTENTS_PATTERN = "|".join(map(re.escape, _CONTENTS))


def check_ownership(run: Path) -> None:
    """Refuse a folder that is not a run's, if it has files with the names that a run uses."""
    if (run / RUN_STAMP).exists():
        read_identity(run)
        return
    taken = [run / name for name in _CONTENTS if os.path.lexists(run / name)]
    taken += leftovers(run, _CONTENTS_PATTERN)
    if (run / LOCK).is_file() and (run / LOCK).stat().st_size:  # locking would truncate it
        taken.append(run / LOCK)
    if taken:
        raise UserError(
            f"`run.dir`: {run} is not a Burnish run, and a run would overwrite its "
            f"{taken[0].name}. Choose another folder."
        )


def keep_edited_config(run: Path) -> None:
    """Set `config.yaml` aside if it is not what the run wrote, since a start rewrites it."""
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
    """Delete the tables of the steps after `kept`, which will be done again.

    A step writes its tables before its metrics, so the run's own reach at most one step past the
    last that it `recorded`. Any later table is someone else's, and is only renamed.
    """
    for name in (ROLLOUTS, EVALS):
        for step, file in by_step(run / name, ".parquet").items():
            if step > recorded + 1 or not file.is_file():
                log.warning("%s is not this run's. It is renamed to end in .kept.", file)
                set_aside(file, f"{file.name}.kept")
            elif step > kept:
                file.unlink()


def sweep_run(run: Path) -> None:
    """Delete what a killed process left half written or half deleted."""
    sweep(run, _CONTENTS_PATTERN)
    sweep(run / CHECKPOINTS, STEP_PATTERN)
    for name in (ROLLOUTS, EVALS):
        sweep(run / name, rf"{STEP_PATTERN}\.parquet")
