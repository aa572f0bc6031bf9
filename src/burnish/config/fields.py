"""The value types and the base class that the config's sections are declared with."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path_to_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)
"""Lets the user write a single item where a list is expected."""

Int = Annotated[int, BeforeValidator(_reject_bool)]
Float = Annotated[float, BeforeValidator(_reject_bool)]
Count = Annotated[Int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
UnitInterval = Annotated[Float, Field(ge=0, le=1)]
BelowOne = Annotated[Float, Field(ge=0, lt=1)]
Seconds = Annotated[Float, Field(gt=0, le=1e6)]
Location = Annotated[Text, BeforeValidator(_path_to_text)]


class Section(BaseModel):
    """A group of config keys. It is immutable, and rejects unknown keys, NaN and infinity.

    The docstring under each field is that key's description in `docs/config.md`.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
