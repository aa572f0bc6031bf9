"""The failures that are reported as one short message, with no traceback."""

import difflib
from collections.abc import Iterable

from burnish.redaction import redact


class BurnishError(Exception):
    """The run cannot go on, for a reason that the message gives in full."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class UserError(BurnishError):
    """A mistake in the config, data, model or reward. The message names it and the remedy."""


class BrokenReward(UserError):
    """A reward or the environment failed on too many episodes."""


class BrokenPart(UserError):
    """The user's own estimator, loss or aggregation failed, and no weight has changed."""


class OutOfMemory(BurnishError):
    """A pass ran out of memory, and changed no weight."""


class Diverged(BurnishError):
    """The weights no longer give finite logits, so they are not worth saving."""


class LearnerFailed(BurnishError):
    """A rank of the learner raised or hung, so the ranks are out of step and cannot be saved."""


class LearnerLost(LearnerFailed):
    """A rank's process is gone. The run can start again from its last checkpoint."""


class SamplerLost(BurnishError):
    """A sampler died, hung or stopped answering. Another can take its place."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them when none is near."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"The choices are: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    """What another library's exception says, cut to fit inside a message of ours."""
    return redact(str(error)).strip().partition("\n")[0] or type(error).__name__


def is_shortage(error: BaseException) -> bool:
    """Whether memory ran out. The CPU's allocator and CUDA's libraries say so only in words."""
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return told or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
