"""How config text is read and written: YAML without its traps, and `${VAR}`."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import yaml

from burnish.errors import UserError

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}
_VARIABLE = re.compile(r"\$\$\{|\$\{(?P<name>[A-Za-z_]\w*)(:-(?P<default>[^}]*))?\}")
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|(API|ACCESS|PRIVATE)_?KEY)(_|$)", re.IGNORECASE
)
_SHORTEST_SECRET = 12
_DEFERRED = re.compile("\ue000(\\w+)\ue000")
"""What stands for a variable that another machine will fill in. The marks are of private use."""
_deferring = ContextVar("deferring", default=False)


class _Loader(yaml.SafeLoader):
    """Reads `1e-6` as a number and `no`, `010` and `12:30` as text, as YAML 1.1 does not."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"`{key.value}` is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes text that either `_Loader` or a stock reader would take for something else."""


for _tag, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(
            f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None
        )
# Kubernetes reads these as a boolean and as a number.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("([yYnN]|0o[0-7]+)$"), None)


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Only double quotes keep every kind of line break as it is."""
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, None if text.isprintable() else '"'
    )


_Dumper.add_representer(str, _represent_text)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not readable text. Save it as UTF-8.") from None


def format_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def expand(value: Any, origin: str) -> Any:
    """Fill in `${VAR}` and `${VAR:-default}` from the environment. `$${` is a literal `${`."""

    def fill(match: re.Match[str]) -> str:
        name, default = match["name"], match["default"]
        if name is None:
            return "${"
        if default is not None:
            return os.environ.get(name) or default
        private = _SECRET_NAME.search(name) or name.upper().endswith("KEY")
        if _deferring.get() and (private or name not in os.environ):
            return f"\ue000{name}\ue000"
        if name not in os.environ:
            raise UserError(
                f"{origin} uses ${{{name}}}, but that environment variable is not set. Set it, "
                f"give a default as ${{{name}:-value}}, or write $${{{name}}} for the text itself."
            )
        return os.environ[name]

    def fill_all(text: str) -> str | None:
        filled = _VARIABLE.sub(fill, text)
        return None if filled == "null" != text else filled

    return _map_text(value, fill_all)


@contextmanager
def deferring() -> Iterator[None]:
    """Within this, `expand` leaves secrets and unset variables for `conceal` to write back."""
    token = _deferring.set(True)
    try:
        yield
    finally:
        _deferring.reset(token)


def conceal(value: Any) -> Any:
    """What `expand` turns into `value`, with the environment's secrets left as `${NAME}`."""
    secrets = {
        secret: f"${{{name}}}"
        for name, secret in sorted(os.environ.items())
        if _SECRET_NAME.search(name) and len(secret) >= _SHORTEST_SECRET
    }

    def hide(text: str) -> str:
        text = text.replace("${", "$${")
        for secret, variable in secrets.items():
            text = text.replace(secret, variable)
        return _DEFERRED.sub(r"${\1}", text)

    return _map_text(value, hide)


def _map_text(value: Any, change: Callable[[str], str | None]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    return value
