"""What a check finds."""

from typing import Literal, NamedTuple

Status = Literal["ok", "skipped", "warning", "FAILED"]


class CheckResult(NamedTuple):
    """One line of the doctor's output."""

    status: Status
    text: str
    """What the check found and, if that is a problem, how to fix it."""


def format_size(size: float) -> str:
    """Format a number of bytes in GB, or in MB if it is under 0.1 GB."""
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.0f} MB"
