"""Limits on a config's size, and on how much of a value an error message shows.

The size limits keep loading fast, even with YAML aliases that expand exponentially.
"""

from collections.abc import Mapping
from numbers import Number
from pathlib import Path
from typing import Any

from burnish.errors import UserError
from burnish.redaction import redact

MAX_BYTES = 2 * 2**20
MAX_FILES = 64
MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_CHARACTERS = 500_000
MAX_SHOWN_CHARACTERS = 200


class ConfigTooLarge(UserError):
    """A config exceeds one of the size limits."""


class ConfigBudget:
    """Counts a config's size against the limits. A file and those it inherits share one budget."""

    def __init__(self) -> None:
        self._files = self._bytes = self._values = self._characters = 0

    def read_file(self, path: Path) -> bytes:
        """Read a config file, but no more of it than the limit allows."""
        self._files += 1
        if self._files > MAX_FILES:
            raise ConfigTooLarge(
                f"{path}: `defaults` names more than {MAX_FILES} files in all, counting repeats. "
                "Merge some of them."
            )
        with path.open("rb") as file:
            contents = file.read(MAX_BYTES - self._bytes + 1)
        self._bytes += len(contents)
        if self._bytes > MAX_BYTES:
            raise ConfigTooLarge(
                f"{path}: the config is larger than the limit of {MAX_BYTES >> 20} MiB. If this "
                "file holds tasks, give it as data=FILE."
            )
        return contents

    def charge(self, origin: str, depth: int = 0, values: int = 0, characters: int = 0) -> None:
        """Add values and characters at nesting level `depth`. Raises `ConfigTooLarge`."""
        self._values += values
        self._characters += characters
        if depth > MAX_DEPTH:
            raise ConfigTooLarge(
                f"{origin}: lists and mappings are nested more than {MAX_DEPTH} levels deep, or "
                "one contains itself. Flatten them."
            )
        for used, limit, unit in (
            (self._values, MAX_VALUES, "values"),
            (self._characters, MAX_CHARACTERS, "characters"),
        ):
            if used > limit:
                raise ConfigTooLarge(
                    f"{origin}: the config has more than {limit:,} {unit}, with its aliases and "
                    "variables expanded. Move large data into a file, and give that file's path."
                )

    def charge_tree(self, tree: Any, origin: str, depth: int = 0) -> None:
        """Add all the values in a nested structure. One that appears twice is counted twice."""
        self.charge(origin, depth, 1, len(tree) if isinstance(tree, str | bytes) else 0)
        if isinstance(tree, Mapping):
            for key, item in tree.items():
                self.charge(origin, characters=len(key) if isinstance(key, str) else 0)
                self.charge_tree(item, origin, depth + 1)
        elif isinstance(tree, list | tuple | set | frozenset):
            for item in tree:
                self.charge_tree(item, origin, depth + 1)


def check_limits(settings: Mapping[str, Any]) -> None:
    """Refuse settings that are too large or too deep, or that contain themselves."""
    budget = ConfigBudget()
    for key, value in settings.items():
        budget.charge_tree(value, f"`{key}`", depth=1)


def shorten(text: str, start: int = 0) -> str:
    """Return one short line of `text`, from index `start`, for an error message."""
    # Redact first, because a secret that is split in two would no longer be recognized.
    text = redact(text)
    shown = text[start : start + MAX_SHOWN_CHARACTERS].partition("\n")[0]
    return f"{'...' if start else ''}{shown}{'...' if start + len(shown) < len(text) else ''}"


def describe_value(value: Any) -> str:
    """Format a value for an error message. An object such as a model shows only its type."""
    if isinstance(value, str | Number | list | tuple | dict | None):
        return shorten(repr(value))
    return f"an object of type `{type(value).__name__}`"
