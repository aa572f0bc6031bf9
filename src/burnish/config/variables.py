"""Expands `${VAR}` when a config is read, and writes secrets back as `${VAR}` when it is saved."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from burnish import redaction
from burnish.config.keys import takes_mapping
from burnish.config.syntax import ConfigBudget
from burnish.errors import UserError
from burnish.redaction import REDACTED, map_text, redact_settings

# An unclosed default is matched too, so that the text after it is searched only once.
_VARIABLE = re.compile(
    r"\$\$\{|\$\{(?P<name>[A-Za-z_]\w*)((:-(?P<default>[^}]*+))?\}|(?P<unclosed>:-.*))", re.DOTALL
)
_UNFILLED = re.compile("\ue000(\\w+)\ue000")
"""Matches the marker for a variable that is not filled in yet: its name between two private-use
characters."""
_for_another_machine = ContextVar("for_another_machine", default=False)
_templates: dict[str, tuple[str, dict[str, str]]] = {}
"""For each expanded string, the text that the user wrote and the variables that were filled in."""


def expand(
    value: Any, origin: str, budget: ConfigBudget | None = None, allow_unset: bool = False
) -> Any:
    """Fill in `${VAR}` and `${VAR:-default}` from the environment. `$${` is a literal `${`.

    If `allow_unset` is true, an unset variable is not an error yet, because a later setting may
    replace the value that uses it. `require_secrets` reports any that remain.
    """
    charge = (budget or ConfigBudget()).charge

    def expand_text(text: str) -> str | None:
        used: dict[str, str] = {}

        def fill(match: re.Match[str]) -> str:
            name, default = match["name"], match["default"]
            if name is None or match["unclosed"]:
                return match[0].replace("$${", "${")
            if default is not None and not os.environ.get(name):
                return default
            unset = name not in os.environ
            private = default is None and redaction.is_secret_variable(name)
            if (_for_another_machine.get() and (private or unset)) or (allow_unset and unset):
                return f"\ue000{name}\ue000"
            if unset:
                raise UserError(
                    f"{origin} uses ${{{name}}}, but that environment variable is not set. Set it, "
                    f"give a default as ${{{name}:-value}}, or write $${{{name}}} for the text "
                    "itself."
                )
            used[name] = os.environ[name]
            charge(origin, characters=len(used[name]))
            return used[name]

        def without_default(match: re.Match[str]) -> str:
            if match["default"] is None:
                return match[0]
            return f"${{{match['name']}}}" if match["name"] in used else _escape(match["default"])

        filled = _VARIABLE.sub(fill, text)
        if used:
            _templates[filled] = _VARIABLE.sub(without_default, text), used
        return None if filled == "null" != text else filled

    return map_text(value, expand_text)


@contextmanager
def leave_secret_variables_unexpanded() -> Iterator[None]:
    """Make `expand` skip secret and unset variables, so that a cluster can fill them in later."""
    token = _for_another_machine.set(True)
    try:
        yield
    finally:
        _for_another_machine.reset(token)


def with_placeholders(tree: Any) -> Any:
    """Return a copy of settings that is safe to store, with a placeholder for each secret.

    A secret from an environment variable becomes `${NAME}`. Any other secret becomes `REDACTED`,
    and cannot be recovered from the copy.
    """
    escaped = map_text(tree, _escape)
    names = {v: k for k, v in sorted(os.environ.items()) if redaction.is_unlikely_by_chance(v)}

    def restore(value: Any, plain: Any, redacted: Any) -> Any:
        if isinstance(value, dict):
            return {key: restore(value[key], plain[key], redacted[key]) for key in value}
        if isinstance(value, list):
            return list(map(restore, value, plain, redacted))
        if not isinstance(value, str):
            return value
        secret, (template, used) = plain != redacted, _templates.get(value, ("", {}))
        if used and all(os.environ.get(name) == filled for name, filled in used.items()):
            return template if secret else plain
        # A Python caller may have passed `os.environ[NAME]`, so look the name up by its value.
        return f"${{{names[value]}}}" if secret and value in names else plain

    return redact_settings(restore(tree, escaped, redact_settings(escaped)))


def fill_placeholders(stored: Any, variables: Mapping[str, str]) -> Any:
    """Replace each `${NAME}` in stored settings with `variables[NAME]`, or else with `REDACTED`."""

    def fill(match: re.Match[str]) -> str:
        return variables.get(match["name"], REDACTED) if match["name"] else "${"

    return map_text(stored, lambda text: _VARIABLE.sub(fill, text))


def require_secrets(settings: Mapping[str, Any]) -> None:
    """Raise `UserError` if a setting still holds a redacted secret or an unset `${NAME}`."""
    problems = []
    for key, path, text in _strings(settings):
        within = f" (at `{path}`)" if path else ""
        if REDACTED in text:
            problems.append(
                f"`{key}`{within} held a secret, which was not stored. Give it again as {key}=..., "
                "or write ${NAME} in the config to read it from an environment variable."
            )
        elif (unset := _UNFILLED.search(text)) and not _for_another_machine.get():
            problems.append(
                f"`{key}`{within} uses ${{{unset[1]}}}, but that environment variable is not set."
            )
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))


def redacted_keys(settings: Mapping[str, Any]) -> list[str]:
    """Return the keys of the dotted settings that hold `REDACTED`."""
    return list(dict.fromkeys(key for key, _, text in _strings(settings) if REDACTED in text))


def restores_secrets(stored: Any, given: Any) -> bool:
    """Return whether the data sources in `given` are the `stored` ones, with their secrets added.

    This is true if a stored path contains a redacted secret, and both lists of paths are equal once
    credentials are removed.
    """

    def paths(sources: Any) -> list[str]:
        listed = sources if isinstance(sources, list) else [sources]
        return [str(x.get("path") if isinstance(x, Mapping) else x) for x in listed]

    before, after = (list(map(redaction.strip_credentials, paths(x))) for x in (stored, given))
    return before == after and any(REDACTED in path for path in paths(stored))


def _escape(text: str) -> str:
    return _UNFILLED.sub(r"${\1}", text.replace("${", "$${"))


def _strings(settings: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yield (key, path, text) for each string in the settings.

    `key` is the narrowest key that an override can set, and `path` locates the string inside its
    value.
    """

    def walk(key: str, path: str, value: Any) -> Iterator[tuple[str, str, str]]:
        if isinstance(value, str):
            yield key, path.lstrip("."), value
        elif isinstance(value, Mapping):
            for name, item in value.items():
                yield from walk(key, f"{path}.{name}", item)
        elif isinstance(value, list | tuple):
            for number, item in enumerate(value):
                yield from walk(key, f"{path}[{number}]", item)

    for key, value in settings.items():
        if key == "reward" and isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        if (key == "reward" or takes_mapping(key)) and isinstance(value, Mapping):
            for name, item in value.items():
                yield from walk(f"{key}.{name}", "", item)
        else:
            yield from walk(key, "", value)
