"""The settings that a run with `run.fork_from` inherits from its parent."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.config.keys import KEYS, flatten, nest, without_keys
from burnish.config.rules import find_unused_keys
from burnish.config.schema import Config
from burnish.config.variables import expand
from burnish.errors import UserError
from burnish.redaction import remember_secrets

_NOT_INHERITED = ("run.dir", "run.mirror", "run.fork_from", "monitor.name")
"""The keys that a fork does not inherit, because they identify the parent or its output."""


def _parent_folder(fork_from: str) -> Path:
    """Return the folder of the run that `fork_from` names, directly or through a checkpoint.

    Only the path's text is used, because the run or the checkpoint may have been deleted.
    """
    path = Path(fork_from).expanduser()
    is_checkpoint = path.parent.name == "checkpoints" and path.name.startswith("step-")
    return path.parent.parent if is_checkpoint else path


def inherit_settings(given: Mapping[str, Any], run_file: str) -> dict[str, Any]:
    """Return the settings that a fork inherits from its parent run.

    `given` holds the fork's own settings, which the caller applies on top of the result. `run_file`
    is the name of the file that stores a run's settings (`run.json`). If the parent is gone, that
    file is read from the fork's own folder.
    """
    parent = _parent_folder(given["run.fork_from"])
    folder = str(given.get("run.dir") or f"{parent if parent.name else parent.resolve()}-fork")
    for key, place in (("run.dir", folder), ("run.mirror", given.get("run.mirror"))):
        if place and Path(str(place)).expanduser().resolve().is_relative_to(parent.resolve()):
            raise UserError(
                f"`{key}` must be outside {parent}, because a fork never writes to its parent."
            )
    settings = without_keys(_read_settings(parent / run_file), _NOT_INHERITED)
    settings = settings or _read_settings(Path(folder, run_file).expanduser())
    for key in [key for key in settings if key.endswith(".options")]:
        section = key.removesuffix(".options")
        name = settings.get(f"{section}.name")
        if section != "algorithm" and given.get(f"{section}.name", name) != name:
            del settings[key]  # These options were for the function that the fork replaces.
    return settings | {"run.dir": folder}


def drop_unused(settings: dict[str, Any], inherited: set[str]) -> dict[str, Any]:
    """Drop the `inherited` keys that have no effect after a fork's own changes."""
    # Skip the `model` keys, which may still hold Python objects, and `reward.NAME` options, which
    # are not keys of the schema.
    plain = {k: v for k, v in settings.items() if k in KEYS and not k.startswith("model.")}
    try:
        config = Config.model_validate(nest(plain))
    except (ValueError, UserError):  # The later validation of the whole config reports this.
        return settings
    unused = {key for key, _ in find_unused_keys(config)}
    unused |= {"reward"} if config.algorithm.offline else set()
    if unused := unused & inherited:  # Without them, further keys may have no effect.
        return drop_unused(without_keys(settings, unused), inherited - unused)
    return settings


def _read_settings(file: Path) -> dict[str, Any]:
    """Read a `run.json` as dotted settings, or return `{}` if the file is unreadable.

    An unreadable file is reported later, when the fork starts.
    """
    try:
        tree = expand(json.loads(file.read_bytes())["settings"], str(file), allow_unset=True)
        remember_secrets(tree)
        # Validation adds the keys that did not exist when the run started.
        return flatten(Config.model_validate(nest(flatten(tree))).model_dump(mode="json"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
