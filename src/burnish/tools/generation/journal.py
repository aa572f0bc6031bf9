"""The file in which `burnish generate` keeps finished tasks, so that a stopped job can resume.

Its first line identifies the job. Each later line holds one task's responses, and the tasks are in
the order in which they finished.
"""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from burnish.errors import UserError
from burnish.runs.atomic import writing

OutputRow = dict[str, Any]

_MAGIC = b'{"burnish_generate": '


class Journal:
    """The open file in which `burnish generate` stores each finished task's responses.

    Only the offset of each line is kept in memory.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.done: set[int] = set()
        """The tasks that need not be sampled again."""
        self._offsets: dict[int, int] = {}
        file.seek(0)
        header = file.readline()
        if header and not header.startswith(_MAGIC):
            raise UserError(f"{path} exists, and Burnish did not write it. Give another --output.")
        end = file.tell()
        for number, line in enumerate(file, start=2):
            if not line.endswith(b"\n"):  # The process was killed while it wrote this line.
                file.truncate(end)
                break
            try:
                entry = json.loads(line)
                self._register(entry["task"], entry["failed"], end)
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{path}, line {number} is damaged. Delete that line.") from None
            end += len(line)
        self._job = json.loads(header)["burnish_generate"] if self._offsets else None

    def begin(self, job: dict[str, Any]) -> None:
        """Start the job that `job` describes, or check that the stored responses are that job's."""
        if self._job is None:
            self._file.truncate(0)
            self._append({"burnish_generate": job})
        elif changed := [key for key in job if job[key] != self._job.get(key, job[key])]:
            raise UserError(
                f"{self.path} holds the responses of an unfinished job with another "
                f"`{changed[0]}`. Undo that to resume it, or give another --output."
            )

    def add(self, task: int, rows: list[OutputRow], failed: bool) -> None:
        """Store a task's responses. If its grading or its episodes `failed`, a resume redoes it."""
        offset = self._append({"task": task, "failed": failed, "rows": rows})
        self._register(task, failed, offset)

    def tasks(self) -> Iterator[list[OutputRow]]:
        """Yield each task's responses, in the order of the tasks."""
        for _, offset in sorted(self._offsets.items()):
            self._file.seek(offset)
            yield json.loads(self._file.readline())["rows"]

    def _register(self, task: int, failed: bool, offset: int) -> None:
        self._offsets[task] = offset
        if not failed:
            self.done.add(task)

    def _append(self, entry: dict[str, Any]) -> int:
        with writing(self.path):
            offset = self._file.seek(0, 2)
            self._file.write(json.dumps(entry, default=str).encode() + b"\n")
            self._file.flush()
        return offset


@contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    """Open or create the journal beside `output`, and lock it against other processes."""
    path = output.with_name(f"{output.name}.partial")
    with writing(path):
        file = path.open("a+b")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another process is writing {output}. Give another --output."
            ) from None
        try:
            yield Journal(path, file)
        finally:
            if not file.seek(0, 2):
                path.unlink()
