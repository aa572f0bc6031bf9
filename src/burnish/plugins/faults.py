"""How an exception from a user's code is reported."""

import traceback
from pathlib import Path

from burnish.errors import first_line
from burnish.redaction import redact
from burnish.types import Fault

_OURS = str(Path(__file__).parents[1])
_MOST_FRAMES = 12


def fault_of(error: BaseException, subject: str) -> Fault:
    """`subject` starts the message, as in "On tasks.jsonl, line 1, the reward `f`"."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_OURS)]
    message = f"{subject} raised {type(error).__name__}: {first_line(error)}"
    if theirs:
        own = [frame for frame in theirs if frame.filename == theirs[0].filename][-1]
        message += f" (at {own.filename}:{own.lineno})"
    shown = (theirs or frames[-1:])[-_MOST_FRAMES:]
    lines = [*traceback.format_list(shown), *traceback.format_exception_only(error)]
    return Fault(f"{message}.", redact("".join(lines)).rstrip()[-4000:])
