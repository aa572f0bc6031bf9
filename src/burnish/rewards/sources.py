"""Choosing the reward functions for each data source."""

from collections.abc import Sequence
from typing import Protocol

from burnish.config.entries import RewardConfig, SourceConfig
from burnish.errors import UserError
from burnish.plugins.finding import PassedObjects
from burnish.rewards.reward_function import RewardFunction
from burnish.types import Task


class TaskSource(Protocol):
    """The part of a `DataSource` that is needed to choose and check its rewards."""

    name: str
    config: SourceConfig

    def samples(self) -> tuple[Task, Task | None]:
        """Return the first task, and the first task with no answer, if any."""


def rewards_by_source(
    sources: Sequence[TaskSource],
    default: Sequence[RewardConfig],
    given: PassedObjects,
    held_out: Sequence[TaskSource] = (),
) -> dict[str, list[RewardFunction]]:
    """Build each source's reward functions, check them against its tasks, and key them by name.

    A source without a `reward` of its own uses `default`. A held-out source uses the rewards of the
    training source with the same name.
    """
    functions: dict[str, RewardFunction] = {}
    chosen: dict[str, Sequence[RewardConfig]] = {}
    rewards: dict[str, list[RewardFunction]] = {}
    for source in (*sources, *held_out):
        own = source.config.reward
        if source in held_out and own is None and source.name not in chosen:
            own = _inherit_rewards(source, [chosen[trained.name] for trained in sources], default)
        if source.name not in chosen:
            chosen[source.name] = default if own is None else own
            if any(chosen[source.name].count(part) > 1 for part in chosen[source.name]):
                raise UserError("`reward` lists one entry twice. Give it once, with a `weight`.")
        elif own is not None and tuple(own) != tuple(chosen[source.name]):
            raise UserError(
                f"`data.val`: the source `{source.name}` has another reward than in `data.train`. "
                "Give it another `name`."
            )
        rewards[source.name] = []
        for part in chosen[source.name]:
            if (key := part.model_dump_json()) not in functions:
                functions[key] = RewardFunction(part, given)
            functions[key].check(*source.samples())
            rewards[source.name].append(functions[key])
    return rewards


def _inherit_rewards(
    source: TaskSource, trained: list[Sequence[RewardConfig]], default: Sequence[RewardConfig]
) -> tuple[RewardConfig, ...]:
    """Choose rewards for a held-out source that names none. They must be used in training too."""
    if default in trained or all(parts == trained[0] for parts in trained):
        return tuple(default if default in trained else trained[0])
    raise UserError(
        f"`data.val`: which reward judges `{source.name}`? Give it a `reward`, or the `name` of a "
        "source in `data.train`."
    )
