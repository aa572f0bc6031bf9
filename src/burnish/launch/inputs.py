"""What a run is given besides its model: tasks, rewards and an environment, checked together."""

from typing import NamedTuple

from burnish.config.schema import Config
from burnish.data.splits import Splits, load_splits
from burnish.envs.world import Setting
from burnish.errors import UserError
from burnish.plugins.finding import Given
from burnish.plugins.naming import code_digest
from burnish.rewards.calling import Reward
from burnish.rewards.sources import rewards_by_source


class Inputs(NamedTuple):
    tasks: Splits
    rewards: dict[str, list[Reward]]
    """By the name of a source."""
    setting: Setting

    def code_digests(self) -> dict[str, str]:
        """Of the user's own code, by its name. A built-in's changes with Burnish."""
        code = {r.config.name: r.function for rewards in self.rewards.values() for r in rewards}
        config, tools = self.setting.config, self.setting.tools.values()
        code |= {entry.name: tool.function for entry, tool in zip(config.tools, tools, strict=True)}
        code |= {config.name: self.setting.factory} if config.name else {}
        return {name: code_digest(function) for name, function in code.items() if ":" in name}


def load_inputs(config: Config, given: Given) -> Inputs:
    setting = Setting(config.env, given)
    tasks = load_splits(config.data, needs_prompts=not config.env.name)
    sources = [*tasks.train, *tasks.val]
    rewards = rewards_by_source(sources, config.reward, given)
    for source in sources:
        if not rewards[source.name] and not config.env.name:
            raise UserError(f"The source `{source.name}` should name at least one reward.")
        setting.check(source.samples()[0])
    return Inputs(tasks, rewards, setting)
