"""Calls a user's function: matches its arguments by name, and reads its result or its error."""

import copy
import inspect
import math
import re
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, SupportsFloat

from burnish.errors import BrokenComponent, UserError, did_you_mean, first_line, is_out_of_memory
from burnish.redaction import redact
from burnish.types import Fault, Metrics

_PACKAGE_DIR = str(Path(__file__).parents[1])
_MAX_FRAMES = 12
_SYNONYMS = {"completion": "response"}
"""Argument names from other libraries with their Burnish equivalents, for "Did you mean" hints."""


class Signature:
    """Calls a user's function with only the arguments that it names, such as a row's columns."""

    def __init__(self, function: Callable[..., Any], where: str) -> None:
        """`where` names the function at the start of an error, as in "The reward `f`"."""
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            problem = f"{where} does not name its arguments. Wrap it in a function that does."
            raise UserError(problem) from None
        self._function, self._where = function, where
        self.has_var_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._positional_only = [p.name for p in named if p.kind is p.POSITIONAL_ONLY]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]

    def check_options(self, options: Collection[str]) -> None:
        """Raise `UserError` if the function does not accept one of the configured `options`."""
        for option in options:
            if option not in self.names and not self.has_var_kwargs:
                hint = did_you_mean(option, self.names) if self.names else ""
                raise UserError(f"{self._where} has no option `{option}`. {hint}")

    def check(self, offered: Collection[str], origin: str) -> None:
        """Raise `UserError` if a required argument is missing from the data row at `origin`."""
        known = {*offered, *map(to_argument_name, offered)}
        for name in self.required:
            if name not in known:
                meant = _SYNONYMS[name] if _SYNONYMS.get(name) in known else name
                raise UserError(
                    f"{self._where} takes `{name}`, which is not a column of {origin}. "
                    f"{did_you_mean(meant, offered)}"
                )

    def call(self, offered: Mapping[str, Any], copies: bool = True) -> Any:
        """Call the function with the values in `offered` that it accepts.

        With `copies`, the values are deep-copied, so the function is free to modify them.
        """
        kwargs = {name: offered[name] for name in self.names if name in offered}
        if len(kwargs) < len(self.names):
            aliases = {to_argument_name(name): value for name, value in offered.items()}
            kwargs = {name: aliases[name] for name in self.names if name in aliases} | kwargs
        kwargs = {**offered, **kwargs} if self.has_var_kwargs else kwargs
        kwargs = copy.deepcopy(kwargs) if copies else kwargs
        args = [kwargs.pop(name) for name in self._positional_only if name in kwargs]
        return self._function(*args, **kwargs)

    def call_component(self, offered: Mapping[str, Any]) -> Any:
        """Call a user's loss or estimator. Its errors, except OOM, become `BrokenComponent`."""
        try:
            return self.call(offered, copies=False)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fault = describe_fault(error, self._where)
            raise BrokenComponent(f"{fault.message}\n{fault.traceback}") from error


def to_argument_name(name: str) -> str:
    """Normalize a column name to an argument name: " Final Answer" becomes `final_answer`."""
    return re.sub(r"[^\w.]+", "_", name.lower()).strip("_")


def to_finite_float(value: Any) -> float | None:
    """Convert `value` to a float. Returns None if it is not a single finite number."""
    try:
        number = float(value) if isinstance(value, SupportsFloat) else math.nan
    # Arrays, tensors and huge integers raise these.
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def extract_metrics(entries: Mapping[Any, Any]) -> Metrics:
    """Keep the entries that are finite numbers, as metrics."""
    numbers = {str(name): to_finite_float(entry) for name, entry in entries.items()}
    return {name: number for name, number in numbers.items() if number is not None}


def describe_fault(error: BaseException, subject: str) -> Fault:
    """Describe `error`, leaving out Burnish's own frames. The traceback's secrets are redacted.

    `subject` starts the message, as in "On tasks.jsonl, line 1, the reward `f`".
    """
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(_PACKAGE_DIR)]
    message = f"{subject} raised {type(error).__name__}: {first_line(error)}"
    if user_frames:
        origin = [frame for frame in user_frames if frame.filename == user_frames[0].filename][-1]
        message += f" (at {origin.filename}:{origin.lineno})"
    shown = (user_frames or frames[-1:])[-_MAX_FRAMES:]
    lines = [*traceback.format_list(shown), *traceback.format_exception_only(error)]
    return Fault(f"{message}.", redact("".join(lines)).rstrip()[-4000:])
