"""The base classes of built-in rewards and tools, which validate their options."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_snake

from burnish.config.fields import Count, Seconds
from burnish.errors import UserError, did_you_mean
from burnish.sandbox.runner import Sandbox


class Builtin(BaseModel):
    """The base class of built-in rewards and tools. Its pydantic fields are the user's options."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Sandboxed(Builtin):
    """A built-in that runs code in a sandbox. Creating one checks that the sandbox works.

    The fields are described in `Sandbox` and in docs/concepts/sandbox.md.
    """

    seconds: Seconds = 10.0
    memory_mb: Count = 1024
    processes: Count = 16
    output_mb: Annotated[float, Field(ge=0.001)] = 8.0
    packages: bool = False
    unsafe_no_sandbox: bool = False

    @property
    def sandbox(self) -> Sandbox:
        """The sandbox that these options describe."""
        limits = (self.seconds, self.memory_mb, self.processes, self.output_mb)
        return Sandbox(*limits, self.packages, self.unsafe_no_sandbox)

    @model_validator(mode="after")
    def _check_sandbox(self) -> Self:
        self.sandbox.require(f"`{to_snake(type(self).__name__)}`")
        return self


def configure(found: Any, options: dict[str, Any], where: str) -> tuple[Any, dict[str, Any]]:
    """Apply `options` to the reward or tool `found`. Returns its callable and per-call options.

    A built-in takes its options once, at construction. A user's function gets them on every call.
    `where` names it at the start of an error, as in "The reward `regex`".
    """
    if not (isinstance(found, type) and issubclass(found, Builtin)):
        return found, options
    try:
        return found.model_validate(options), {}
    except ValidationError as error:
        problem = error.errors()[0]
    name = str(next(iter(problem["loc"]), ""))
    if problem["type"] == "extra_forbidden":
        known = [field.alias or name for name, field in found.model_fields.items()]
        hint = did_you_mean(name, known) if known else "It has none."
        raise UserError(f"{where} has no option `{name}`. {hint}")
    if problem["type"] == "missing":
        raise UserError(f"{where} needs the option `{name}`.")
    complaint = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    raise UserError(f"{where}: {f'`{name}` ' if name else ''}{complaint}.")
