"""Reading and writing the config's YAML, with strict scalar rules and within the size limits.

The rules are close to YAML 1.2, but stored configs depend on the differences, so no library fits.
PyYAML follows YAML 1.1: it reads `1e-6` as a string, `no` as false, `010` as 8 and `12:30` as 750.
ruamel.yaml follows 1.2, but reads `010`, `0o10`, `0x10` and `.inf` as numbers and `2026-01-02` as a
date. Here those are all strings. Neither library limits how far aliases expand.
"""

import re
from itertools import chain
from typing import Any, NamedTuple

import yaml

from burnish.config.limits import MAX_DEPTH, ConfigBudget
from burnish.errors import UserError

_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _Size(NamedTuple):
    """The size of a YAML node with its aliases expanded."""

    height: int
    values: int
    characters: int


class _Loader(yaml.SafeLoader):
    """A safe loader with this module's scalar rules, which also rejects duplicate keys.

    It checks the size limits while it composes nodes. Checking afterward would be too late, because
    constructing the values copies every merge key.
    """

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, text: str | bytes, origin: str, budget: ConfigBudget) -> None:
        super().__init__(text)
        self._origin, self._budget = origin, budget
        self._depth = 0
        self._sizes: dict[yaml.Node, _Size] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        where = f"{self._origin}, line {event.start_mark.line + 1}"
        self._budget.charge(where, self._depth)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            # A node has no size until it is complete, so such an alias is inside its own anchor.
            size = self._sizes.get(node, _Size(MAX_DEPTH + 1, 0, 0))
            self._budget.charge(where, self._depth + size.height, size.values, size.characters)
        elif isinstance(node, yaml.ScalarNode):
            is_key = isinstance(parent, yaml.MappingNode) and index is None
            size = self._sizes[node] = _Size(0, 0 if is_key else 1, len(node.value))
            self._budget.charge(where, 0, size.values, size.characters)
        else:
            self._budget.charge(where, values=1)
            self._sizes[node] = self._measure(node)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"`{key.value}` is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # as in `!!int x`, or 5,000 digits
            problem = f"cannot read this value as {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def _measure(self, node: yaml.CollectionNode) -> _Size:
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes = [self._sizes[child] for child in children]
        return _Size(
            max((size.height + 1 for size in sizes), default=0),
            1 + sum(size.values for size in sizes),
            sum(size.characters for size in sizes),
        )


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes any string that `_Loader` or stock PyYAML would read as another type."""


for _tag, _pattern in _SCALAR_PATTERNS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(
            f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None
        )
# Kubernetes reads these as a boolean and as a number.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("([yYnN]|0o[0-7]+)$"), None)


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Double-quote a string with unprintable characters. No other style keeps every line break."""
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, None if text.isprintable() else '"'
    )


_Dumper.add_representer(str, _represent_text)


def parse_yaml(text: str | bytes, origin: str, budget: ConfigBudget | None = None) -> Any:
    """Parse one YAML document. `origin` names it in errors."""
    try:
        return _Loader(text, origin, budget or ConfigBudget()).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not readable text. Save it as UTF-8.") from None


def format_yaml(tree: Any) -> str:
    """Format plain values as YAML that `parse_yaml` and other readers load unchanged."""
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
