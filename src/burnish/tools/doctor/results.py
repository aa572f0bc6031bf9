"""What a check finds."""

from typing import Literal, NamedTuple

Status = Literal["ok", "skipped", "warning", "FAILED"]


class CheckResult(NamedTuple):
    status: Status
    text: str
    """What was found and, unless all is well, what to do about it."""


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.0f} MB"
