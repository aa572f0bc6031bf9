"""The schema seen as dotted keys, such as `train.lr`."""

from collections.abc import Iterator, Mapping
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


def keys_under(section: str) -> list[str]:
    return [key for key in KEYS if key.startswith(f"{section}.")]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys. A key whose value is itself a mapping keeps it whole."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and keys_under(key):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree
