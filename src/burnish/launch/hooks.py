"""Finds the user's callbacks, task sampler, schedule and optimizer, and checks their arguments."""

from typing import NamedTuple

from burnish.config.schema import Config
from burnish.plugins.finding import PassedObjects
from burnish.plugins.hook import Hook
from burnish.training.callbacks import Callbacks
from burnish.training.custom_task_sampler import load_task_sampler
from burnish.training.schedule import load_schedule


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


def load_hooks(config: Config, given: PassedObjects) -> Hooks:
    """Find the functions that `config` names, without calling them."""
    callbacks, task_sampler = Callbacks(config, given), load_task_sampler(config, given)
    optimizer = None
    if config.train.has_custom_optimizer:
        from burnish.learner.custom_optimizer import load_optimizer  # This imports torch.

        optimizer = load_optimizer(config, given)
    return Hooks(callbacks, task_sampler, load_schedule(config.train, given), optimizer)
