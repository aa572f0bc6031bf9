"""A user's function takes what it names."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from burnish.errors import UserError, did_you_mean


def plain_name(name: str) -> str:
    """As an argument could be called: " Final Answer" is `final_answer`."""
    return re.sub(r"[^\w.]+", "_", name.lower()).strip("_")


class Signature:
    def __init__(self, function: Callable[..., Any], where: str) -> None:
        """`where` starts a message, as in "The reward `f`"."""
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            raise UserError(
                f"{where} does not name its arguments. Wrap it in a function that does."
            ) from None
        self._function = function
        self._where = where
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._leading = [p.name for p in named if p.kind is p.POSITIONAL_ONLY]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]

    def check_options(self, options: Collection[str]) -> None:
        for option in options:
            if option not in self.names and not self._takes_any:
                hint = did_you_mean(option, self.names) if self.names else ""
                raise UserError(f"{self._where} has no option `{option}`. {hint}")

    def check(self, offered: Collection[str], origin: str) -> None:
        """Refuse a function that asks for more than the row at `origin` offers."""
        known = {*offered, *map(plain_name, offered)}
        for name in self.required:
            if name not in known:
                raise UserError(
                    f"{self._where} takes `{name}`, which is not a column of {origin}. "
                    f"{did_you_mean(name, offered)}"
                )

    def call(self, offered: Mapping[str, Any], copies: bool = True) -> Any:
        """With `copies`, the function is free to change what it gets."""
        given = {name: offered[name] for name in self.names if name in offered}
        if len(given) < len(self.names):
            aliases = {plain_name(name): value for name, value in offered.items()}
            given = {name: aliases[name] for name in self.names if name in aliases} | given
        given = {**offered, **given} if self._takes_any else given
        given = copy.deepcopy(given) if copies else given
        leading = [given.pop(name) for name in self._leading if name in given]
        return self._function(*leading, **given)
