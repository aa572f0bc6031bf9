"""The types that config keys are declared with: numbers, rewards, tools and data sources."""

import json
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, TypeAdapter, WrapValidator


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path_to_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_json_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options`, or raise `ValueError` if one cannot be stored with the run as JSON."""
    for name, value in options.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError(
                f"the option `{name}` should be text, a number, or lists and mappings of those. "
                "Bind any other object with functools.partial"
            ) from None
    return options


OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)
"""Lets the user write a single item where a list is expected."""

Int = Annotated[int, BeforeValidator(_reject_bool)]
Float = Annotated[float, BeforeValidator(_reject_bool)]
Count = Annotated[Int, Field(ge=1)]
NonNegativeInt = Annotated[Int, Field(ge=0)]
NonNegative = Annotated[Float, Field(ge=0)]
Positive = Annotated[Float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
UnitInterval = Annotated[Float, Field(ge=0, le=1)]
BelowOne = Annotated[Float, Field(ge=0, lt=1)]
Seconds = Annotated[Float, Field(gt=0, le=1e6)]
JsonOptions = Annotated[dict[str, Any], AfterValidator(_check_json_options)]
Location = Annotated[Text, BeforeValidator(_path_to_text)]
ColumnNames = Annotated[tuple[Text, ...], OneOrMany]
ChoiceAnswerKind = Literal["label", "text", "from_0", "from_1"]


class Section(pydantic.BaseModel):
    """A group of config keys. It is immutable, and rejects unknown keys, NaN and infinity.

    The docstring under each field is that key's description in `docs/reference/config.md`.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class PluginConfig(Section):
    """A reward or tool: its `name`, and any other entries, which are passed to it as options."""

    model_config = ConfigDict(extra="allow")

    name: Text

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _check_options(self) -> Self:
        _check_json_options(self.options)
        return self

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}


class RewardConfig(PluginConfig):
    """One reward function, and its weight in the total reward."""

    weight: Float = 1.0


Rewards = Annotated[tuple[RewardConfig, ...], OneOrMany]


class SourceConfig(Section):
    """One source in `data.train` or `data.val`. Null fields inherit from `data` and `reward`."""

    path: Location
    name: Text | None = None
    weight: Positive | None = None
    reward: Rewards | None = None
    prompt_key: Text | None = None
    answer_key: Text | None = None
    image_key: Text | None = None
    prompt_template: Text | None = None
    encoding: Text | None = None
    hidden_columns: ColumnNames | None = None
    choice_answers: ChoiceAnswerKind | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value


_SINGLE_SOURCE: TypeAdapter[Any] = TypeAdapter(Location | None)
_SOURCE_LIST: TypeAdapter[Any] = TypeAdapter(tuple[SourceConfig, ...])


def _validate_sources(value: Any, _: Callable[[Any], Any]) -> Any:
    """Validate `data.train` or `data.val` as either one location or a list of sources.

    The value's type selects the form, so that an error describes only the form that the user wrote.
    """
    if not isinstance(value, dict | list | tuple):
        return _SINGLE_SOURCE.validate_python(value)
    if not value:
        raise ValueError("should name at least one source")
    return _SOURCE_LIST.validate_python([value] if isinstance(value, dict) else value)


Sources = Annotated[str | tuple[SourceConfig, ...] | None, WrapValidator(_validate_sources)]
