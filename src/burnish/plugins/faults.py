"""Turns an exception in the user's code into a short message and a traceback."""

import traceback
from pathlib import Path

from burnish.errors import first_line
from burnish.redaction import redact
from burnish.types import Fault

_PACKAGE_DIR = str(Path(__file__).parents[1])
_MAX_FRAMES = 12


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
