"""Calls a user's function with just the arguments that its signature names."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from burnish.errors import UserError, did_you_mean


def to_argument_name(name: str) -> str:
    """Normalize a column name to an argument name: " Final Answer" becomes `final_answer`."""
    return re.sub(r"[^\w.]+", "_", name.lower()).strip("_")


class Signature:
    """The parameters of a user's function, matched by name against the values on offer."""

    def __init__(self, function: Callable[..., Any], where: str) -> None:
        """`where` names the function at the start of an error, as in "The reward `f`"."""
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            raise UserError(
                f"{where} does not name its arguments. Wrap it in a function that does."
            ) from None
        self._function = function
        self._where = where
        self._has_var_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._positional_only = [p.name for p in named if p.kind is p.POSITIONAL_ONLY]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]

    def check_options(self, options: Collection[str]) -> None:
        """Raise `UserError` if the function does not accept one of the configured `options`."""
        for option in options:
            if option not in self.names and not self._has_var_kwargs:
                hint = did_you_mean(option, self.names) if self.names else ""
                raise UserError(f"{self._where} has no option `{option}`. {hint}")

    def check(self, offered: Collection[str], origin: str) -> None:
        """Raise `UserError` if a required argument is missing from the data row at `origin`."""
        known = {*offered, *map(to_argument_name, offered)}
        for name in self.required:
            if name not in known:
                raise UserError(
                    f"{self._where} takes `{name}`, which is not a column of {origin}. "
                    f"{did_you_mean(name, offered)}"
                )

    def call(self, offered: Mapping[str, Any], copies: bool = True) -> Any:
        """Call the function with the values in `offered` that it accepts.

        With `copies`, the values are deep-copied, so the function is free to modify them.
        """
        kwargs = {name: offered[name] for name in self.names if name in offered}
        if len(kwargs) < len(self.names):
            aliases = {to_argument_name(name): value for name, value in offered.items()}
            kwargs = {name: aliases[name] for name in self.names if name in aliases} | kwargs
        kwargs = {**offered, **kwargs} if self._has_var_kwargs else kwargs
        kwargs = copy.deepcopy(kwargs) if copies else kwargs
        args = [kwargs.pop(name) for name in self._positional_only if name in kwargs]
        return self._function(*args, **kwargs)
