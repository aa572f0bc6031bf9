"""The entries of settings that are lists: rewards, tools and sources of data."""

import json
import os
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, TypeAdapter, WrapValidator, model_validator

from burnish.config.fields import Float, Listed, Location, Section, Text


def storable(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError(
                f"the option `{name}` should be text, a number, or lists and mappings of those. "
                "Bind any other object with functools.partial"
            ) from None
    return options


class PluginConfig(Section):
    """A name. Any entry that is not a field is an option of what it names."""

    model_config = ConfigDict(extra="allow")

    name: Text

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _storable(self) -> Self:
        storable(self.options)
        return self

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}


class RewardConfig(PluginConfig):
    weight: Float = 1.0


Rewards = Annotated[tuple[RewardConfig, ...], Listed]


class SourceConfig(Section):
    """One of several sources. What is null here comes from `data` and `reward`."""

    path: Location
    name: Text | None = None
    weight: Annotated[Float, Field(gt=0)] | None = None
    reward: Rewards | None = None
    prompt_key: Text | None = None
    answer_key: Text | None = None
    prompt_template: Text | None = None
    encoding: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value


_ONE: TypeAdapter[Any] = TypeAdapter(Location | None)
_SEVERAL: TypeAdapter[Any] = TypeAdapter(tuple[SourceConfig, ...])


def _one_or_several(value: Any, _: Callable[[Any], Any]) -> Any:
    """Each form gets only its own complaints."""
    if not isinstance(value, dict | list | tuple):
        return _ONE.validate_python(value)
    if not value:
        raise ValueError("should name at least one source")
    return _SEVERAL.validate_python([value] if isinstance(value, dict) else value)


Sources = Annotated[str | tuple[SourceConfig, ...] | None, WrapValidator(_one_or_several)]
