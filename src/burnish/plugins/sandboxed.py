"""The options of a built-in that runs what the model wrote."""

from typing import Annotated, Self

from pydantic import Field, model_validator
from pydantic.alias_generators import to_snake

from burnish.config.fields import Count, Seconds
from burnish.plugins.options import Builtin
from burnish.sandbox.jail import Sandbox


class Sandboxed(Builtin):
    seconds: Seconds = 10.0
    memory_mb: Count = 1024
    processes: Count = 16
    output_mb: Annotated[float, Field(ge=0.001)] = 8.0
    packages: bool = False
    unsafe_no_sandbox: bool = False

    @property
    def jail(self) -> Sandbox:
        limits = (self.seconds, self.memory_mb, self.processes, self.output_mb)
        return Sandbox(*limits, self.packages, self.unsafe_no_sandbox)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        self.jail.require(f"`{to_snake(type(self).__name__)}`")
        return self
