"""The schema's dotted keys, such as `train.lr`, and conversion to and from nested sections."""

from collections.abc import Container, Iterator, Mapping
from functools import cache
from typing import Any

from pydantic.fields import FieldInfo

from burnish.config.fields import Section
from burnish.config.schema import Config


def _walk(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_walk(Config))
"""Every dotted key with its pydantic field, in the schema's order."""


@cache
def keys_under(section: str) -> tuple[str, ...]:
    """Return the dotted keys inside a section. There are none if `section` is not a section."""
    return tuple(key for key in KEYS if key.startswith(f"{section}."))


def takes_mapping(key: str) -> bool:
    """Return whether `key` is a setting whose value is a mapping, such as `env.options`."""
    return key in KEYS and isinstance(KEYS[key].default, dict)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested sections to dotted keys. A key that takes a mapping keeps it as its value."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and keys_under(key):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Convert dotted keys to nested sections. This is the inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree


def without_keys(flat: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if key not in keys}
