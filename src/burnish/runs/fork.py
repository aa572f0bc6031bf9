"""Finds the checkpoint that a new fork starts from, and checks that the fork can continue it."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from burnish.config.keys import flatten
from burnish.config.load import validate
from burnish.config.rules import is_under
from burnish.config.schema import Config
from burnish.config.variables import fill_placeholders
from burnish.errors import UserError
from burnish.runs.checkpoints import find_checkpoint
from burnish.runs.formats import CHECKPOINTS, CRITIC, METRICS, STOPPED, step_name
from burnish.runs.history import History
from burnish.runs.identity import Change, Identity, blocks_fork, changed_settings, read_identity
from burnish.types import Metrics

log = logging.getLogger(__name__)

START_AFRESH = "Or leave out `run.fork_from`, and give the weights to start from as `model`."


class Parent(NamedTuple):
    """The run that a fork starts from. Its folder is only ever read."""

    run: Path
    step: int
    identity: Identity
    config: Config
    changes: list[Change]
    """The fork's changes to its parent's settings, in the keys that a resume may not change."""
    records: list[Metrics]
    """The metrics that the fork starts with."""

    @property
    def checkpoint(self) -> Path:
        return self.run / CHECKPOINTS / step_name(self.step)

    def differs_in(self, names: str) -> bool:
        """Whether the fork changes one of the space-separated keys or sections."""
        return any(is_under(change.key, names) for change in self.changes)


def find_parent(config: Config) -> Parent:
    """Find and verify the checkpoint of `run.fork_from`. Refuse settings that do not fit it."""
    try:
        run, step = find_checkpoint(Path(config.run.fork_from or "").expanduser().absolute())
    except UserError as error:
        raise UserError(f"`run.fork_from`: {error}") from None
    identity = read_identity(run)
    stored = validate(flatten(fill_placeholders(identity.settings, os.environ)), whole=False)
    changes = [x for x in changed_settings(identity, config) if x.key != "run.fork_from"]
    if refused := [change.describe() for change in changes if blocks_fork(change, config)]:
        raise UserError(
            f"Cannot fork {run}, because its checkpoint would not fit: {'; '.join(refused)}. Undo "
            f"that. {START_AFRESH}"
        )
    same_batches = config.rollout.prompts_per_step == stored.rollout.prompts_per_step
    if (config.train.passes or config.train.max_passes) and not (
        same_batches and config.data.train == stored.data.train
    ):
        raise UserError(
            "A fork with other data or another batch size cannot count its length in passes. Set "
            f"`train.steps`, which includes the parent's {step} steps."
        )
    return Parent(run, step, identity, stored, changes, _inherit_records(run, step))


def check_fork(parent: Parent, config: Config, needs_critic: bool) -> None:
    """Refuse a fork that has no step to train, or that adds a critic or images."""
    if config.train.steps <= parent.step:
        raise UserError(
            f"`train.steps` is {config.train.steps}, but the fork starts after step {parent.step} "
            f"of {parent.run}, and counts on from there. Raise it."
        )
    if needs_critic and not (parent.checkpoint / CRITIC).is_dir():
        raise UserError(
            f"Cannot fork {parent.run}: the estimator `{config.algorithm.estimator}` needs a "
            f"critic, and that run has none. Choose another `algorithm`. {START_AFRESH}"
        )
    if config.model.vision != parent.config.model.vision:
        raise UserError(
            f"Cannot fork {parent.run}: the data has images, and that run loaded its model for "
            f"text alone. Use data without images. {START_AFRESH}"
        )
    log.info("Forking %s after step %d.", parent.run, parent.step)
    for change in parent.changes:
        log.info("%s.", change.describe())


def reads_same_data(parent: Parent, config: Config) -> bool:
    """Whether the fork reads its parent's sources in the same way, and so keeps its data split."""
    return config.data == parent.config.data and not parent.differs_in("algorithm.name")


def _inherit_records(run: Path, step: int) -> list[Metrics]:
    """Return the parent's metrics up to `step`.

    The validation and timing metrics of `step` are left out, since the fork evaluates it again.
    """
    records = {int(record["step"]): record for record in History(run / METRICS).records}
    last = records.get(step, {"step": step})
    own = ("val/", "time/", STOPPED)
    last = {name: value for name, value in last.items() if not name.startswith(own)}
    return [*(record for number, record in records.items() if number < step), last]
