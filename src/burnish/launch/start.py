"""The way in for both the command and Python. Quick checks come before torch is imported."""

from collections.abc import Mapping
from pathlib import Path

from burnish.config.schema import Config
from burnish.data.splits import load_splits
from burnish.errors import UserError
from burnish.rewards.calling import Reward
from burnish.rewards.finding import RewardFunction, find_reward, forgetting_imports
from burnish.telemetry.console import logging_to, plain_console
from burnish.telemetry.progress import Progress


def start(config: Config, functions: Mapping[str, RewardFunction]) -> Path:
    """Train or resume, and return the run folder. `functions` are rewards given as objects."""
    if config.model.name is None:
        raise UserError(
            "There is no model. Give one, as in model=HuggingFaceTB/SmolLM2-135M-Instruct, or "
            "try `burnish train quickstart`."
        )
    console = plain_console(stderr=True)
    with logging_to(console), forgetting_imports():
        tasks = load_splits(config.data)
        rewards = [Reward(p.name, find_reward(p.name, functions), p.weight) for p in config.reward]
        for reward in rewards:
            for split in filter(None, tasks):
                reward.check(split)

        from burnish.launch.local import run_locally

        return run_locally(config, tasks, rewards, Progress(console, config.train))
