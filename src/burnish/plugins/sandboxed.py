"""The sandbox options shared by built-ins that run model-written code."""

from typing import Annotated, Self

from pydantic import Field, model_validator
from pydantic.alias_generators import to_snake

from burnish.config.fields import Count, Seconds
from burnish.plugins.options import Builtin
from burnish.sandbox.jail import Sandbox


class Sandboxed(Builtin):
    """A built-in that runs code in a sandbox. Creating one checks that the sandbox works.

    The fields are described in `Sandbox` and in docs/sandbox.md.
    """

    seconds: Seconds = 10.0
    memory_mb: Count = 1024
    processes: Count = 16
    output_mb: Annotated[float, Field(ge=0.001)] = 8.0
    packages: bool = False
    unsafe_no_sandbox: bool = False

    @property
    def jail(self) -> Sandbox:
        """The sandbox that these options describe."""
        limits = (self.seconds, self.memory_mb, self.processes, self.output_mb)
        return Sandbox(*limits, self.packages, self.unsafe_no_sandbox)

    @model_validator(mode="after")
    def _check_sandbox(self) -> Self:
        self.jail.require(f"`{to_snake(type(self).__name__)}`")
        return self
