"""`run.json` and `config.yaml`: what a run is, and whether a new start continues it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from burnish.config.load import dump_config
from burnish.config.resume import changes_of_meaning
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.runs.atomic import write_text
from burnish.runs.formats import read_stamped, stamped

log = logging.getLogger(__name__)

STAMP, CONFIG = "run.json", "config.yaml"
_REMEDY = "Undo that to resume, or set `run.dir` to start another run."


@dataclass(frozen=True)
class Identity:
    inputs: Mapping[str, str]
    """Fingerprints of the model and the data, by the key that names each."""
    rewards: Mapping[str, str]
    """Fingerprints of the reward functions' code."""


def read_identity(folder: Path) -> Identity:
    fields = read_stamped(folder / STAMP)
    return Identity(fields["inputs"], fields["rewards"])


def write_identity(folder: Path, identity: Identity, config: Config) -> None:
    write_text(folder / STAMP, stamped(vars(identity)))
    write_text(folder / CONFIG, dump_config(config))


def check_config(folder: Path, config: Config) -> None:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} holds a run, but its {CONFIG} is gone. Put it back to resume.")
    if changes := changes_of_meaning((folder / CONFIG).read_text(encoding="utf-8"), config):
        listed = "; ".join(f"`{key}` was {old!r}, and is now {new!r}" for key, old, new in changes)
        raise UserError(f"{folder} holds a run with other settings: {listed}. {_REMEDY}")


def check_identity(folder: Path, stored: Identity, current: Identity) -> None:
    if changed := [key for key, old in stored.inputs.items() if current.inputs.get(key) != old]:
        keys = " and ".join(f"`{key}`" for key in changed)
        raise UserError(f"{folder} holds a run with other contents in {keys}. {_REMEDY}")
    # Only a warning: mending a reward that broke is the usual reason to start again.
    for name, old in stored.rewards.items():
        if current.rewards.get(name) != old:
            log.warning(
                "The code of the reward `%s` has changed since this run last started.", name
            )
