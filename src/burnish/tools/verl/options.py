"""Parses and validates verl's Hydra command line, against the tables in `keys.py`."""

import json
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from burnish.config.syntax import ConfigBudget, parse_yaml
from burnish.errors import UserError
from burnish.tools.verl.keys import ACTOR, ALIASES, DEFAULTS, FIXED, NOT_NEEDED, RESTRICTED

T = TypeVar("T")
_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_ACCEPTED_TYPES: dict[type, tuple[str, tuple[type, ...]]] = {
    bool: ("True or False", (bool,)),
    int: ("a whole number", (int,)),
    float: ("a number", (int, float)),
    dict: ("a mapping", (dict,)),
    list: ("a list", (list,)),
}
_VERL_CONFIG_NAME = re.compile(r"(\./)?config|d?[ap]po(_megatron)?_trainer(\.yaml)?")
_QUOTED_OR_KEY = re.compile(r"""'(\\'|[^'])*'|"(\\"|[^"])*"|(?<=[{,])\s*\w+:(?!/)""")
_MAX_REFERENCE_DEPTH = 8


class VerlOptions:
    """The options on a verl command line, with verl's defaults for the rest.

    `options[key]` returns the value of a key in `DEFAULTS`. `given` holds those that the command
    line sets, and `not_needed` names the ignored options that only tune verl's internals. The
    constructor raises `UserError` for an unknown or unsupported option.
    """

    def __init__(self, arguments: Iterable[str]) -> None:
        self.given: dict[str, Any] = {}
        self.not_needed: list[str] = []
        self._unknown: list[str] = []
        self._all: dict[str, Any] = {}
        self._names: dict[str, dict[str, Any]] = {}
        """Maps each translated key to its given values, by the name or alias that was typed."""
        overrides, config_names = _split_config_flags(arguments)
        for argument in overrides:
            self._add_override(*_parse_override(argument))
        engines = [*config_names, *map(self.written, ("model_engine", f"{ACTOR}.strategy"))]
        named = [str(engine) for engine in engines]
        implied = any(name.startswith(f"{ACTOR}.megatron.") for name in self._all)
        self.megatron = any("megatron" in name for name in named) or (
            implied and not any(name.startswith("fsdp") for name in named)
        )
        """Whether verl would train with Megatron, and not FSDP."""
        if self._unknown:
            lines = "".join(map(_format_unknown_option, self._unknown))
            raise UserError(
                "Burnish does not know these options, and they may change the result. "
                f"docs/getting-started/migrating.md lists those that it does.{lines}"
            )
        self._check_values()

    def __getitem__(self, key: str) -> Any:
        default = DEFAULTS[key]
        value = self._interpolate(self.given.get(key, default))
        description, types = _ACCEPTED_TYPES.get(type(default), ("", ()))
        if types and type(value) not in types:
            raise UserError(f"`{key}` should be {description}, and is {value!r}.")
        return str(value) if isinstance(default, str) else value

    def written(self, key: str) -> Any:
        """Return the value that the command line sets for any verl key, or else None."""
        return self._interpolate(self._all.get(key))

    def is_null(self, key: str) -> bool:
        """Whether the command line sets this key to null."""
        return key in self._all and self._all[key] is None

    def changed_names(self) -> list[str]:
        """List the translated options that differ from verl's defaults, as the user typed them."""
        changed = (key for key in self._names if self[key] != DEFAULTS[key])
        return [name for key in changed for name in self._names[key]]

    def count(self, key: str, default_value: int = 0) -> int:
        """Return a key's value, which must be a positive integer. Null gives `default_value`."""
        value = default_value if self[key] is None else self[key]
        if type(value) is not int or value < 1:
            raise UserError(f"`{key}` should be a whole number above 0, and is {value!r}.")
        return value

    def one_of(self, key: str, *allowed: str | None) -> Any:
        """Return a key's value, and refuse one that is not `allowed`."""
        if self[key] not in allowed:
            known = ", ".join(filter(None, allowed))
            raise UserError(f"`{key}` is {self[key]!r}, and Burnish has only: {known}.")
        return self[key]

    def choice(self, key: str, table: Mapping[str, T]) -> T:
        """Look a key's value up in `table`, and refuse a value that is not there."""
        return table[self.one_of(key, *table)]

    def _add_override(self, name: str, value: Any) -> None:
        """Resolve an option's alias, and classify the option as translated, ignored or unknown."""
        old = next((old for old in ALIASES if f"{name}.".startswith(f"{old}.")), None)
        key = ALIASES[old] + name.removeprefix(old) if old else name
        mappings = (k for k, default in DEFAULTS.items() if isinstance(default, dict))
        owner = next((k for k in mappings if key.startswith(f"{k}.")), None)
        self._all[key] = value
        if key in DEFAULTS:
            # A null, as in `lr_warmup_steps=null`, falls back to an alias's value or the default.
            values = self._names.setdefault(key, {})
            values.pop(name, None)
            values |= {} if value is None else {name: value}
            self.given[key] = next(iter(values.values()), DEFAULTS[key])
        elif owner:
            self.given[owner] = _with_entry(self[owner], key.removeprefix(f"{owner}."), value)
        elif isinstance(value, dict):
            for inner, inner_value in value.items():
                self._add_override(f"{name}.{inner}", inner_value)
        elif any(fnmatchcase(key, pattern) for pattern in (*NOT_NEEDED, *RESTRICTED)):
            self.not_needed += [name] * (name not in self.not_needed)
        elif key not in FIXED:
            self._unknown.append(name)

    def _check_values(self) -> None:
        """Refuse a value that `FIXED` or `RESTRICTED` rules out, and aliases that disagree."""
        for key in self._all.keys() & FIXED.keys():
            if (value := self.written(key)) != (only := self._interpolate(FIXED[key])):
                raise UserError(f"`{key}` can only be {only}: Burnish does not support {value}.")
        for pattern, (allowed, reason) in RESTRICTED.items():
            for key in (key for key in self._all if fnmatchcase(key, pattern)):
                if (value := self.written(key)) not in (None, *allowed):
                    raise UserError(f"`{key}={value}` is not supported: {reason}. Remove it.")
        # verl's releases disagree on which of a setting's names wins.
        for values in self._names.values():
            filled = list(map(self._interpolate, values.values()))
            if any(value != filled[0] for value in filled):
                names = " and ".join(f"`{name}`" for name in values)
                raise UserError(f"{names} are one setting, but have different values. Give one.")

    def _interpolate(self, value: Any, depth: int = 0, budget: ConfigBudget | None = None) -> Any:
        """Replace each `${other.key}` in a value, as Hydra does."""
        if not isinstance(value, str):
            return value
        budget = budget or ConfigBudget()

        def resolve(match: re.Match[str]) -> Any:
            known = ChainMap(self.given, self._all, DEFAULTS)
            if match[1] not in known or depth > _MAX_REFERENCE_DEPTH:
                raise UserError(f"Cannot fill in {match[0]}. Write its value instead.")
            budget.charge(match[0], values=1, characters=len(str(known[match[1]])))
            return self._interpolate(known[match[1]], depth + 1, budget)

        whole = _REFERENCE.fullmatch(value)
        return resolve(whole) if whole else _REFERENCE.sub(lambda match: str(resolve(match)), value)


def _with_entry(mapping: Any, path: str, value: Any) -> dict[str, Any]:
    """Return a copy of `mapping` with `value` at the dotted `path`."""
    entries = mapping if isinstance(mapping, dict) else {}
    name, _, rest = path.partition(".")
    return {**entries, name: _with_entry(entries.get(name), rest, value) if rest else value}


def _format_unknown_option(unknown: str) -> str:
    """Format an unknown option as a line of the error, suggesting a similar key if there is one."""
    section, _, name = unknown.rpartition(".")
    names = [key.rpartition(".")[2] for key in DEFAULTS if key.rpartition(".")[0] == section]
    hints = (f": did you mean `{near}`?" for near in get_close_matches(name, names, 1, 0.85))
    return f"\n  {unknown}{next(hints, '')}"


def _split_config_flags(arguments: Iterable[str]) -> tuple[list[str], list[str]]:
    """Split arguments into `key=value` overrides and values of `--config-name`/`--config-path`."""
    overrides, configs = [], []
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag not in ("--config-name", "--config-path"):
            overrides.append(word)
        elif _VERL_CONFIG_NAME.fullmatch(value := value if equals else next(words, "")):
            configs.append(value)
        else:
            raise UserError(
                f"`{flag} {value}` is a config of yours, which Burnish cannot read. "
                "Pass its settings as key=value options."
            )
    return overrides, configs


def _parse_override(argument: str) -> tuple[str, Any]:
    """Parse one `key=value` argument in Hydra's syntax."""
    name, equals, text = argument.lstrip("+").partition("=")
    if not equals or not re.fullmatch(r"\w[\w.@/-]*", name):
        raise UserError(
            f"`{argument}` is not an option of the form key=value. Give what follows "
            "`python -m verl.trainer.main_ppo`, and write out whatever a config file of yours sets."
        )
    if text == "None":
        return name, None
    if text.startswith(("[", "{", "'", '"')) or re.fullmatch(r"[\w.+-]+", text):
        return name, parse_yaml(_QUOTED_OR_KEY.sub(_as_yaml, text), f"`{argument}`")
    return name, text


def _as_yaml(match: re.Match[str]) -> str:
    """Rewrite a Hydra quoted string or mapping key as YAML.

    In Hydra a backslash escapes only a quote, and a mapping's colon needs no space after it.
    """
    quote = match[0][0]
    if quote not in "'\"":
        return f"{match[0]} "
    return json.dumps(match[0][1:-1].replace(f"\\{quote}", quote), ensure_ascii=False)
