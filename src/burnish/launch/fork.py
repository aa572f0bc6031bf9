"""Starts a forked run from its parent run's weights, optimizer state and position in the data."""

import logging
from dataclasses import replace
from typing import Any

from burnish.chat.chat_format import ChatFormat
from burnish.config.schema import Config
from burnish.data import splits
from burnish.data.position import DataPosition
from burnish.data.sources import DataSource
from burnish.data.splits import Splits
from burnish.errors import UserError, first_line
from burnish.launch.episodes import EpisodeSpec, load_episode_spec
from burnish.launch.inputs import RunInputs, load_tasks
from burnish.launch.prepare_tasks import make_chat, prepare_tasks
from burnish.runs.checkpoints import Checkpoints
from burnish.runs.fork import START_AFRESH, Parent
from burnish.runs.identity import Fork, Identity, changed_inputs
from burnish.telemetry.console import log_level
from burnish.training.context import TrainState

log = logging.getLogger(__name__)

_EPISODE_KEYS = "env agent"


def restore_parent(parent: Parent, config: Config, current: Identity, state: TrainState) -> None:
    """Load the parent's checkpoint into `state`, whose models are still the initial ones."""
    model = {name: x for name, x in current.inputs.items() if name.startswith("model.")}
    if changed := changed_inputs(parent.identity.inputs, model):
        raise UserError(
            f"Cannot fork {parent.run}: {changed} differ from that run's. `model` must be the "
            f"model that it started from, and not its result. {START_AFRESH}"
        )
    Checkpoints(parent.checkpoint.parent).restore(state, parent.step)
    if not parent.checkpoint.is_dir():  # Its optional files may not have been read.
        raise UserError(f"{parent.checkpoint} was pruned while it was read. Start the fork again.")
    # The checkpoint holds the adapted KL coefficient, which would replace a new one.
    if parent.differs_in("algorithm.kl_coef") or not config.algorithm.kl_target:
        state.kl_coef = config.algorithm.kl_coef


def continue_data(
    parent: Parent,
    config: Config,
    inputs: RunInputs,
    current: Identity,
    state: TrainState,
    chat: ChatFormat,
    architecture: Any,
) -> Fork:
    """Find the data position at which a fork continues, and return it in a `Fork` record.

    This warns if tasks may repeat, or if one run trains on the other's held-out tasks. `state` must
    hold the parent's checkpoint.
    """
    parent_batches = parent.step + state.refills
    if config.algorithm.offline:  # Offline training has no dynamic sampling to refill batches.
        state.refills = 0
    try:
        # Messages about the parent's data would seem to be about the fork's.
        with log_level("burnish.data", logging.ERROR):
            tasks, env_spec = _load_parent_tasks(parent, inputs, current)
            # The parent's initial model may be gone, so use the fork's model for its chat format.
            old_config = parent.config.model_copy(update={"model": config.model})
            old_chat = make_chat(old_config, chat.tokenizer, None, env_spec)
            old_chat = replace(old_chat, declared_eos_ids=chat.declared_eos_ids)
            sampler = prepare_tasks(tasks, parent.config, architecture, old_chat).train
    except UserError as error:
        log.warning(
            "Cannot read the data that %s was trained on: %s. So the fork starts at the beginning "
            "of its data, and will repeat any of the %d prompts that run has read which are still "
            "in it. Nothing checks whether one run trains on the other's held-out tasks. To "
            "add tasks and continue, start another fork with the old data unchanged and a second "
            'source: data=[{"path": old}, {"path": new}].',
            parent.run,
            first_line(error).rstrip("."),
            parent_batches * parent.config.rollout.prompts_per_step,
        )
        position = DataPosition()
    else:
        _warn_of_overlap(parent, tasks, inputs.tasks)
        if parent.identity.fork:
            sampler.start_at(DataPosition(**parent.identity.fork.data_position))
        count = parent.config.rollout.prompts_per_step
        position = state.tasks.position_after(sampler, parent_batches, count)
        _explain_position(parent, config, is_new=position.offset == 0)
    position = position.model_copy(update={"step": parent.step + state.refills})
    origin = str(parent.run.resolve())
    return Fork(parent=origin, step=parent.step, data_position=position.model_dump(mode="json"))


def _load_parent_tasks(
    parent: Parent, inputs: RunInputs, current: Identity
) -> tuple[Splits, EpisodeSpec]:
    """Return the tasks as the parent read them. Raises `UserError` if they are gone or changed."""
    stored, env_spec = parent.identity, inputs.env_spec
    if parent.differs_in(_EPISODE_KEYS):
        env_spec = load_episode_spec(parent.config, {})
    has_same_rows = all(stored.inputs[x] == current.inputs[x] for x in ("data.train", "data.val"))
    if has_same_rows and not parent.differs_in(f"data algorithm.name {_EPISODE_KEYS}"):
        return inputs.tasks, env_spec  # The files may have moved.
    tasks = load_tasks(parent.config, stored.split_version, env_spec)
    if splits.fingerprint(tasks.train) != stored.inputs["data.train"]:
        raise UserError("its rows have changed since it was trained")
    return tasks, env_spec


def _explain_position(parent: Parent, config: Config, is_new: bool) -> None:
    if config.task_sampler.name:
        return
    if parent.config.task_sampler.name:
        log.warning("A `task_sampler` chose the parent's tasks, so the fork may repeat them.")
    elif is_new:
        log.info(
            "The tasks, their weights or their order differ from the parent's. The prompts that it "
            "has read in its current pass over the data are left out until the next pass."
        )


def _warn_of_overlap(parent: Parent, old: Splits, new: Splits) -> None:
    """Warn of tasks that one of the two runs holds out, while the other trains on them."""

    def crossed(val: list[DataSource], own: list[DataSource], other: list[DataSource]) -> list[str]:
        subsets = (x.where(x.trained_on_mask(other) & ~x.trained_on_mask(own)) for x in val)
        return [task.origin for subset in subsets for task in subset]

    if found := crossed(old.val, old.train, new.train):
        log.warning(
            "The fork trains on %d tasks that %s held out, such as %s. To keep them out, name "
            "them in `data.val`.",
            len(found),
            parent.run,
            found[0],
        )
    if found := crossed(new.val, new.train, old.train):
        log.warning(
            "%d of the fork's held-out tasks are in the training data of %s, such as %s, so its "
            "held-out score may be too high.",
            len(found),
            parent.run,
            found[0],
        )
