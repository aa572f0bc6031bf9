"""Built-ins, whose fields are their options."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from burnish.errors import UserError, did_you_mean


class Builtin(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def configured(cls, options: Mapping[str, Any], where: str) -> Self:
        """`where` starts a message, as in "The reward `regex`"."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            problem = error.errors()[0]
        name = str(next(iter(problem["loc"]), ""))
        if problem["type"] == "extra_forbidden":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            hint = did_you_mean(name, known) if known else "It has none."
            raise UserError(f"{where} has no option `{name}`. {hint}")
        if problem["type"] == "missing":
            raise UserError(f"{where} needs the option `{name}`.")
        complaint = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise UserError(f"{where}: {f'`{name}` ' if name else ''}{complaint}.")


def configure(found: Any, options: dict[str, Any], where: str) -> tuple[Any, dict[str, Any]]:
    """What to call, and the options for each call. A built-in takes its own at the start."""
    if isinstance(found, type) and issubclass(found, Builtin):
        return found.configured(options, where), {}
    return found, options
