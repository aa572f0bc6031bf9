"""The Python interface."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from burnish.errors import UserError


class Run:
    """A finished run, by its folder."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        from burnish.config.load import RUN_STAMP
        from burnish.runs.identity import read_identity

        self.dir = Path(dir)
        if not (self.dir / RUN_STAMP).is_file():
            raise UserError(f"There is no run folder at {self.dir.absolute()}.")
        read_identity(self.dir)  # refuses a format that is newer than ours

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r})"

    @property
    def model_dir(self) -> Path:
        """The final weights and tokenizer, for `from_pretrained`."""
        from burnish.runs.folder import MODEL

        return self.dir / MODEL

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The lines of `metrics.jsonl`: entry n is step n."""
        from burnish.runs.folder import METRICS
        from burnish.runs.history import History

        return History(self.dir / METRICS).records


def train(config: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Train a model, or resume the run that the same call started.

        burnish.train(model="...", data="train.jsonl", reward=my_function, train={"steps": 20})

    `config` is a recipe's name or a YAML file. Each keyword is a section of the config, as a dict
    or as the value of its first key, and overrides `config`. `reward` also takes functions.

    Raises `UserError` for a mistake in the settings, data, model or reward, and `BurnishError`
    when the run cannot go on for another reason.
    """
    # Imported here so that `import burnish` and `burnish --help` stay quick.
    from burnish.config.load import load_config
    from burnish.launch.start import start

    functions: dict[str, Callable[..., Any]] = {}
    if "reward" in settings:
        settings["reward"] = _by_name(settings["reward"], functions)
    source = None if config is None else os.fspath(config)
    return Run(start(load_config(source, settings), functions))


def _by_name(reward: Any, functions: dict[str, Callable[..., Any]]) -> Any:
    """`reward` with each function in it replaced by a name, under which `functions` gets it."""
    from burnish.rewards.naming import name_reward

    if isinstance(reward, list | tuple):
        return [_by_name(part, functions) for part in reward]
    if isinstance(reward, Mapping):
        return {key: _by_name(value, functions) for key, value in reward.items()}
    if not callable(reward):
        return reward
    name = name_reward(reward)
    if name in functions:  # two closures from one factory
        name += f"<{len(functions) + 1}>"
    functions[name] = reward
    return name
