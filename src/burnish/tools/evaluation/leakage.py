"""Whether a run's model was trained on the tasks that it is about to be asked."""

import logging
from pathlib import Path

from burnish.data import splits
from burnish.data.sources import DataSource
from burnish.errors import UserError
from burnish.launch.inputs import load_tasks
from burnish.runs.identity import read_config, read_identity

log = logging.getLogger(__name__)


def find_trained_tasks(run: Path, eval_sources: list[DataSource]) -> set[tuple[str, str]] | None:
    """Return the source and origin of each task in `eval_sources` whose prompt the run trained on.

    Returns None if the run's data is no longer what it trained on, or cannot be read.
    """
    identity, level = read_identity(run), splits.log.level
    # Messages about the run's training data would seem to be about the evaluation tasks.
    splits.log.setLevel(logging.ERROR)
    try:
        trained = load_tasks(read_config(run), identity.split_version).train
    except UserError:
        log.info(
            "The data of %s cannot be read from here, so its overlap with these tasks is unknown.",
            run,
        )
        return None
    finally:
        splits.log.setLevel(level)
    if splits.fingerprint(trained) != identity.inputs.get("data.train"):
        log.warning(
            "The data of %s has changed since training, so it may have trained on these tasks.", run
        )
        return None
    seen = [task for source in eval_sources for task in source.where(source.overlap(trained))]
    if seen:
        log.warning(
            "%d of the %d tasks are in the training data of %s, such as %s.",
            len(seen),
            sum(map(len, eval_sources)),
            run,
            seen[0].origin,
        )
    return {(task.source, task.origin) for task in seen}
