"""Loads and cross-checks a run's inputs: its tasks, rewards, environment, algorithm and hooks."""

import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from burnish.config.fields import RewardConfig
from burnish.config.rules import with_images
from burnish.config.schema import Config
from burnish.data.row_formats import row_format_for
from burnish.data.sources import DataSource
from burnish.data.splits import SPLIT_VERSION, Splits, load_splits
from burnish.errors import UserError
from burnish.launch.episodes import EpisodeSpec, load_episode_spec
from burnish.plugins.finding import PassedObjects, Plugin, SourceBundle, collect_user_sources
from burnish.plugins.hook import Hook
from burnish.redaction import public_name
from burnish.rewards.reward_function import RewardFunction, columns_read, rewards_by_source
from burnish.runs.migrations import migrate_data_config, row_migration
from burnish.training.callbacks import Callbacks
from burnish.training.custom_task_sampler import curriculum_columns, load_task_sampler
from burnish.training.schedule import load_schedule

if TYPE_CHECKING:
    from burnish.algorithms.algorithm import Algorithm

log = logging.getLogger(__name__)


class Hooks(NamedTuple):
    """The user's functions in the training loop. None means that the built-in one is used."""

    callbacks: Callbacks
    task_sampler: Hook | None
    schedule: Hook | None
    optimizer: Hook | None

    @property
    def all(self) -> list[Hook]:
        others = (self.task_sampler, self.schedule, self.optimizer)
        return [*self.callbacks.hooks, *filter(None, others)]


class RunInputs(NamedTuple):
    """Everything that a run is given besides its models."""

    tasks: Splits
    rewards: dict[str, list[RewardFunction]]
    """The reward functions of each data source, by its name."""
    env_spec: EpisodeSpec
    algorithm: "Algorithm | None"
    """The RL algorithm. It is None for SFT, DPO and reward models, which sample nothing."""
    files: SourceBundle
    """The contents of the user's source files, to send to workers. Empty in a run with no
    workers."""
    hooks: Hooks


def load_tasks(
    config: Config, split_version: int = SPLIT_VERSION, env_spec: EpisodeSpec | None = None
) -> Splits:
    """Load the run's training and held-out tasks. Pass `env_spec` if it is already built."""
    data, env_spec = config.data, env_spec or load_episode_spec(config, {})
    if config.algorithm.teacher and not config.reward and not config.has_episode_reward:
        if data.val and not config.has_rewards_for_all:
            raise UserError("`data.val` would do nothing: there is no `reward` to score it with.")
        data = data.model_copy(update={"val_fraction": 0})
    return load_splits(
        migrate_data_config(data, split_version),
        env_spec.needs_prompts,
        row_format_for(config.algorithm.name),
        env_columns=env_spec.columns_taken(),
        migration=row_migration(split_version, config.algorithm),
    )


def describe_columns(
    source: DataSource,
    rewards: Iterable[tuple[Plugin, RewardConfig]],
    env_spec: EpisodeSpec,
    config: Config,
) -> list[str]:
    """Return log lines that list the columns that the model, environment and `rewards` receive."""
    read = [columns_read(function, entry.options) for function, entry in rewards]
    by_reward = None if None in read else [name for names in read for name in names or ()]
    by_env, by_curriculum = env_spec.columns_taken(), curriculum_columns(config)
    return source.row_format.describe_columns(by_reward, by_env, by_curriculum)


def load_inputs(
    config: Config, given: PassedObjects, split_version: int = SPLIT_VERSION
) -> RunInputs:
    """Load the tasks and find the user's code, without calling it. `try_out_code` comes next."""
    env_spec = load_episode_spec(config, given)
    tasks = load_tasks(config, split_version, env_spec)
    sources = [*tasks.train, *tasks.val]
    check_choice_answers(tasks.train, tasks.val, config)
    rewards = rewards_by_source(tasks.train, config.reward, given, tasks.val)
    for source in sources:
        if (
            config.has_rewards_for_all
            and not rewards[source.name]
            and not config.has_episode_reward
        ):
            raise UserError(f"The source `{source.name}` should name at least one reward.")
    for source in sources if config.data.val else tasks.train:
        functions = [(reward.function, reward.config) for reward in rewards[source.name]]
        lines = describe_columns(source, functions, env_spec, config)
        log.info("%s: %s", source.name, " ".join(lines))
    hooks = _load_hooks(config, given)
    if config.algorithm.offline:
        files = collect_user_sources() if config.has_workers else {}
        return RunInputs(tasks, rewards, env_spec, None, files, hooks)

    from burnish.algorithms.algorithm import Algorithm  # This is last, since it imports torch.

    algorithm = Algorithm(config.algorithm, config.critic, given)
    for source in tasks.train:
        algorithm.estimator.check_arguments(source.example_tasks()[0])
    if algorithm.needs_rewards and not (config.has_rewards_for_all or config.has_episode_reward):
        raise UserError(f"{algorithm.estimator.where} needs rewards, but there is no `reward`.")
    files = collect_user_sources() if config.has_workers else {}
    return RunInputs(tasks, rewards, env_spec, algorithm, files, hooks)


def _load_hooks(config: Config, given: PassedObjects) -> Hooks:
    """Find the functions that `config` names, without calling them."""
    callbacks, task_sampler = Callbacks(config, given), load_task_sampler(config, given)
    optimizer = None
    if config.train.has_custom_optimizer:
        from burnish.learner.custom_optimizer import load_optimizer  # This imports torch.

        optimizer = load_optimizer(config, given)
    return Hooks(callbacks, task_sampler, load_schedule(config.train, given), optimizer)


def resolve_vision(config: Config, sources: Iterable[DataSource]) -> Config:
    """Resolve `model.vision` if `sources` have images. Refuse a model that takes only text."""
    if not (
        origin := next(filter(None, (source.first_image_origin() for source in sources)), None)
    ):
        return config

    from burnish.model import loading, multimodal  # These import torch.

    if not multimodal.takes_images(loading.load_architecture(config.model)):
        raise UserError(
            f"{origin} has an image, but {public_name(str(config.model.name))} takes only text. "
            "Use a vision-language model, or list the image's column in `data.hidden_columns`."
        )
    return with_images(config)


def check_choice_answers(
    train: Sequence[DataSource], val: Sequence[DataSource], config: Config
) -> None:
    """Refuse multiple-choice answers that the `choice` reward could not convert to letters."""
    for source in (*train, *val):
        answers = source.row_format.choice_answers
        namesakes = (x.config.reward for x in (source, *train) if x.name == source.name)
        candidates = (*namesakes, config.reward, *(x.config.reward for x in train))
        for reward in next(filter(None, candidates), ()):
            kind = f"from_{reward.options.get('first')}"  # `first` says whether 0 or 1 means A.
            if answers and reward.name == "choice" and kind not in answers.fitting_kinds:
                answers.check()


def try_out_code(inputs: RunInputs) -> None:
    """Check the environment or agent on an example task, and run the loss on synthetic episodes.

    This finds mistakes before the models load. It runs the user's code, so it may change that
    code's state.
    """
    for source in (*inputs.tasks.train, *inputs.tasks.val):
        inputs.env_spec.check(source.example_tasks()[0])
    if inputs.algorithm:
        inputs.algorithm.loss_check.run_on_synthetic_episodes()
