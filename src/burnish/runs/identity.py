"""`run.json`: what a run is, and whether a new start continues it.

It has its own copy of the settings, since users edit `config.yaml` and start from it.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.keys import flatten
from burnish.config.load import RUN_STAMP, SOURCE_KEYS, validate
from burnish.config.resume import Change, changes_of_meaning
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.runs.atomic import write_text
from burnish.runs.formats import read_stamped, stamped

log = logging.getLogger(__name__)

_MENDABLE = (
    "reward",
    "env.name",
    "env.options",
    "env.tools",
    "algorithm.estimator",
    "algorithm.loss",
    "algorithm.aggregation",
    "algorithm.options",
)
_REMEDY = "Undo that to resume, or set `run.dir` to start another run."


@dataclass(frozen=True)
class Identity:
    settings: Mapping[str, Any]
    inputs: Mapping[str, str]
    """Fingerprints of the model and the data, by the key that names each."""
    rewards: Mapping[str, str]
    """Fingerprints of the code of the user's rewards, environment, tools and algorithm."""
    reward_broke: bool = False
    """Whether that is why the run last stopped. Another reward may then take its place."""


def read_identity(folder: Path) -> Identity:
    fields = read_stamped(folder / RUN_STAMP)
    try:
        return Identity(**{name: value for name, value in fields.items() if name != "format"})
    except TypeError:
        raise UserError(f"{folder / RUN_STAMP} is damaged, or is not Burnish's.") from None


def read_config(folder: Path) -> Config:
    """The settings that it last started with, even if they name Python objects or secrets."""
    settings = read_identity(folder).settings
    if not isinstance(settings, Mapping):
        raise UserError(f"{folder / RUN_STAMP} is damaged, or is not Burnish's.")
    return validate(flatten(settings), whole=False)


def write_identity(folder: Path, identity: Identity) -> None:
    write_text(folder / RUN_STAMP, stamped(vars(identity)))


def check_config(folder: Path | str, stored: Identity, config: Config) -> None:
    changes = changes_of_meaning(stored.settings, config)
    if refused := [c for c in changes if not (stored.reward_broke and _is_mending(c))]:
        listed = "; ".join(f"`{key}` was {old!r}, and is now {new!r}" for key, old, new in refused)
        raise UserError(f"{folder} holds a run with other settings: {listed}. {_REMEDY}")


def _is_mending(change: Change) -> bool:
    """Whether it puts other code in place of one that may be broken."""
    if change.key not in SOURCE_KEYS:
        return change.key in _MENDABLE
    sides = (change.before, change.after)
    before, after = (
        [s | {"path": "", "reward": ""} for s in x] if isinstance(x, list) else x for x in sides
    )
    return before == after


def check_contents(folder: Path, stored: Identity, current: Identity, finished: bool) -> None:
    if changed := [key for key, old in stored.inputs.items() if current.inputs.get(key) != old]:
        keys = " and ".join(f"`{key}`" for key in changed)
        raise UserError(f"{folder} holds a run with other contents in {keys}. {_REMEDY}")
    for name, old in stored.rewards.items():
        if current.rewards.get(name, old) == old:
            continue
        if finished and not stored.reward_broke:
            raise UserError(
                f"{folder} holds a finished run, and the code of `{name}` has changed since. Set "
                "`run.dir` to train with the new one."
            )
        # Only a warning: mending a reward is the usual reason to start again.
        log.warning("The code of `%s` has changed since this run last started.", name)
