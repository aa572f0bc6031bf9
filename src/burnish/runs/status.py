"""`run_status.json`, which records how a run ended.

A killed process cannot record anything, so its file still says `running`. The folder's lock shows
whether the process is alive, because the operating system releases the lock of a dead process.
"""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from burnish.errors import BurnishError, Diverged, first_line
from burnish.runs.atomic import write_text
from burnish.runs.formats import MODEL, STATUS
from burnish.runs.recovery import LOCK

_MAX_CAUSE_CHARACTERS = 4000


class RunStatus(BaseModel):
    """Whether a run is training, or how it ended."""

    state: Literal["running", "finished", "interrupted", "diverged", "failed", "killed", "unknown"]
    cause: str | None = None
    """The error's message with its secrets redacted, or the signal that interrupted the run."""
    host: str | None = None
    """The machine of a run that is running or was killed."""
    started: datetime | None = None


def record_start(run: Path) -> None:
    """Record that this process has passed the checks of a resume, and now trains the run."""
    _write(run, RunStatus(state="running", host=socket.gethostname(), started=datetime.now(UTC)))


@contextmanager
def recording_end(run: Path) -> Iterator[None]:
    """Write the run's final status when the `with` block ends. The caller must hold the lock.

    If the block fails before it calls `record_start`, the run has not changed, so its earlier
    status is kept.
    """
    before, ending = _read(run), RunStatus(state="finished")
    try:
        yield
    except BaseException as error:
        ending = _status_after(error)
        raise
    finally:
        if _read(run) != before:
            with suppress(BurnishError):  # On a full disk, the run's own error matters more.
                _write(run, ending)


def read_status(run: Path) -> RunStatus:
    """Find out a run's current state. It is `unknown` for a stopped run that has no record."""
    # The end is recorded before the lock is released, so the lock must be checked first.
    if is_locked(run):
        return RunStatus(state="running")
    stored = _read(run)
    if (run / MODEL).exists() and stored.state != "failed":
        return RunStatus(state="finished")
    return RunStatus(state="killed", host=stored.host) if stored.state == "running" else stored


def is_locked(run: Path) -> bool:
    """Return whether a process has the run open for training. This creates and changes no file."""
    try:
        with (run / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _status_after(error: BaseException) -> RunStatus:
    match error:
        case KeyboardInterrupt():
            return RunStatus(state="interrupted", cause="Ctrl-C")
        case SystemExit(code=143):
            return RunStatus(state="interrupted", cause="SIGTERM")
        case BurnishError():
            cause = str(error)[:_MAX_CAUSE_CHARACTERS]
        case _:
            cause = f"{type(error).__name__}: {first_line(error)}"
    cause = cause.encode(errors="replace").decode()  # UTF-8 cannot hold a lone surrogate.
    return RunStatus(state="diverged" if isinstance(error, Diverged) else "failed", cause=cause)


def _read(run: Path) -> RunStatus:
    try:
        return RunStatus.model_validate_json((run / STATUS).read_bytes())
    except (OSError, ValidationError):
        return RunStatus(state="unknown")


def _write(run: Path, status: RunStatus) -> None:
    write_text(run / STATUS, status.model_dump_json(indent=2, exclude_none=True) + "\n")
