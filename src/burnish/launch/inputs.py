"""What a run is given besides its model: tasks, rewards and an environment, checked together."""

from typing import TYPE_CHECKING, NamedTuple

from burnish.config.schema import Config
from burnish.data.responses import shape_for
from burnish.data.splits import SPLIT_VERSION, Splits, load_splits
from burnish.envs.adapter import EnvSpec
from burnish.errors import UserError
from burnish.plugins.finding import Given, shipment
from burnish.plugins.shipping import SourceBundle
from burnish.rewards.reward_function import RewardFunction
from burnish.rewards.sources import rewards_by_source

if TYPE_CHECKING:
    from burnish.algorithms.algorithm import Algorithm


class RunInputs(NamedTuple):
    tasks: Splits
    rewards: dict[str, list[RewardFunction]]
    """By the name of a source."""
    setting: EnvSpec
    algorithm: "Algorithm | None"
    """None for one that samples nothing."""
    files: SourceBundle
    """The user's code as it was read, if there are workers to send it to."""


def load_tasks(
    config: Config, split_version: int = SPLIT_VERSION, setting: EnvSpec | None = None
) -> Splits:
    """Load the run's training and held-out tasks. `setting` is its environment, if already made."""
    data = config.data
    if config.algorithm.teacher and not config.reward and not config.env.name:
        if data.val:
            raise UserError("`data.val` would do nothing: there is no `reward` to score it with.")
        data = data.model_copy(update={"val_fraction": 0})
    columns = (setting or EnvSpec(config.env, {})).reset_columns() if config.env.name else None
    shape = shape_for(config.algorithm.name)
    return load_splits(data, not config.env.name, shape, version=split_version, env_columns=columns)


def load_inputs(config: Config, given: Given, split_version: int = SPLIT_VERSION) -> RunInputs:
    """Load the tasks and find the user's code, without calling it. `try_out_code` comes next."""
    setting = EnvSpec(config.env, given)
    tasks = load_tasks(config, split_version, setting)
    sources = [*tasks.train, *tasks.val]
    rewards = rewards_by_source(tasks.train, config.reward, given, tasks.val)
    for source in sources:
        if config.reward and not rewards[source.name] and not config.env.name:
            raise UserError(f"The source `{source.name}` should name at least one reward.")
    if config.algorithm.offline:
        return RunInputs(tasks, rewards, setting, None, {})

    from burnish.algorithms.algorithm import Algorithm  # last, since it imports torch

    algorithm = Algorithm(config.algorithm, config.critic, given)
    if algorithm.needs_rewards and not config.reward and not config.env.name:
        raise UserError(f"{algorithm.estimator.where} takes rewards, and there is no `reward`.")
    return RunInputs(tasks, rewards, setting, algorithm, shipment() if config.has_workers else {})


def try_out_code(inputs: RunInputs) -> None:
    """Refuse an environment or a loss that cannot work. This may change their state."""
    for source in (*inputs.tasks.train, *inputs.tasks.val):
        inputs.setting.check(source.samples()[0])
    if inputs.algorithm:
        inputs.algorithm.loss_check.run_on_made_up_episodes()
