"""`Hook`: a user's function that the training loop calls with the arguments that it names."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from burnish.errors import BrokenComponent, UserError, did_you_mean
from burnish.plugins.calling import Signature, describe_fault
from burnish.plugins.finding import PassedObjects, find


class Hook:
    """A callback, task sampler, schedule or optimizer factory, with its configured options."""

    def __init__(
        self,
        key: str,
        name: str,
        options: Mapping[str, Any],
        given: PassedObjects,
        arguments: Collection[str],
        builtin: Mapping[str, str] | None = None,
    ) -> None:
        """Find the function that the config's `key` names, and check that it can be called.

        `arguments` are the names of the values that it may take, besides its `options`.
        `builtin` maps the short names of built-in functions to `module:name`.
        """
        self.name, self.is_given, self._options = name, name in given, options
        self.function = find(name, key, given, builtin or {})
        self.where = f"`{key}`: `{name}`"
        self.signature = Signature(self.function, self.where)
        self.signature.check_options(options)
        bound = self.function.keywords if isinstance(self.function, partial) else {}
        for option in (*options, *bound):
            if option in arguments:
                raise UserError(f"{self.where} gets `{option}` from the run, so do not set it.")
        for argument in self.signature.required:
            if argument not in arguments and argument not in options:
                raise UserError(
                    f"{self.where} takes `{argument}`, which is neither an option nor a value "
                    f"that this run can give it. {did_you_mean(argument, arguments)}"
                )

    def takes(self, argument: str) -> bool:
        """Whether the function would receive `argument`, if that were offered."""
        return argument in self.signature.names or self.signature.has_var_kwargs

    def call(self, **offered: Any) -> Any:
        """Call the function with its options, and those of the `offered` values that it takes."""
        try:
            return self.signature.call({**self._options, **offered}, copies=False)
        except (Exception, SystemExit) as error:
            raise self.failure(error) from error

    def failure(self, error: BaseException) -> BrokenComponent:
        """Return a `BrokenComponent` that describes the user's `error` and where it was raised."""
        return BrokenComponent(describe_fault(error, self.where).message)
