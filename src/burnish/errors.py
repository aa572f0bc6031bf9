"""Errors that are reported as one short message with no traceback, and helpers to word them."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

from burnish.redaction import redact

_MAX_QUOTED_CHARACTERS = 600


class BurnishError(Exception):
    """The run cannot continue. The message gives the full reason, with secrets redacted."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class UserError(BurnishError):
    """A mistake in the config, data, model, reward or environment. The message gives the fix."""


class BrokenReward(UserError):
    """A reward function or the environment failed on too many episodes."""


class BrokenComponent(UserError):
    """A user-defined estimator, loss or aggregation failed. No weight has changed."""


class OutOfMemory(BurnishError):
    """A forward or backward pass ran out of memory. No weight has changed."""


class Diverged(BurnishError):
    """The weights no longer give finite logits, so they are not worth saving."""


class LearnerFailed(BurnishError):
    """A training process failed or hung. The ranks are out of sync, so nothing can be saved."""


class LearnerLost(LearnerFailed):
    """A training process died. The run can restart from its last checkpoint."""


class SamplerLost(BurnishError):
    """A sampler (a rollout worker or server) died or stopped responding. It can be replaced."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices`, or lists them if none is close."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"The choices are: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, redacted, to quote in our own message.

    A long line is truncated in the middle, because it may quote a whole dataset.
    """
    line = redact(str(error)).strip().partition("\n")[0] or type(error).__name__
    if len(line) <= _MAX_QUOTED_CHARACTERS:
        return line
    half = _MAX_QUOTED_CHARACTERS // 2
    return f"{line[:half]} ... {line[-half:]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` means that memory ran out.

    The CPU allocator and some CUDA libraries raise a plain `RuntimeError`, so its text is checked.
    """
    phrases = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    in_message = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return (
        in_message or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`. If it is missing, raise a `UserError` that says `purpose` needs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise UserError(
            f"{purpose} needs the extra `{extra}`. Run: pip install 'burnish[{extra}]'"
        ) from None
