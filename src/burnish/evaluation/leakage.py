"""Whether a run's model was trained on the tasks that it is about to be asked."""

import logging
from pathlib import Path

from burnish.data import splits
from burnish.data.sources import Source
from burnish.errors import UserError
from burnish.launch.inputs import load_tasks
from burnish.runs.identity import read_config, read_identity

log = logging.getLogger(__name__)


def warn_of_leakage(run: Path, asked: list[Source]) -> None:
    level = splits.log.level
    splits.log.setLevel(logging.ERROR)  # it would speak of the run's tasks as if they were asked
    try:
        trained = load_tasks(read_config(run)).train
    except UserError:
        log.info("The data of %s cannot be read from here, so no overlap is looked for.", run)
        return
    finally:
        splits.log.setLevel(level)
    if splits.fingerprint(trained) != read_identity(run).inputs.get("data.train"):
        log.warning("The data of %s has changed since, so it may have trained on these tasks.", run)
    elif seen := splits.overlap(trained, asked):
        count = sum(map(len, asked))
        log.warning(
            "%d of the %d tasks are in the training data of %s, such as %s.",
            len(seen),
            count,
            run,
            seen[0].origin,
        )
