"""Starting a program under limits, and seeing how it ended."""

import json
import os
import secrets
import signal
import site
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from burnish.errors import UserError
from burnish.sandbox import bubblewrap

_MEGABYTE = 2**20
_SCRATCH_BYTES = 64 * _MEGABYTE
_UNUSED_USERS = range(2**30, 2**30 + 2**24)
"""The limit on processes is counted by user, so each sandbox takes one of its own."""
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class ExitResult(NamedTuple):
    status: int | None
    """None if the time ran out."""
    output: str
    errors: str
    overflowed: bool
    """Whether it printed more than it may."""


class SandboxProcess:
    def __init__(self, process: subprocess.Popen[bytes], files: Sequence[IO[bytes]], most: int):
        self._process = process
        self._files = files
        self._most = most
        self._killed = False

    def finish(self, seconds: float) -> ExitResult:
        """Wait so long for it to end, then end it and all that it started."""
        # `Popen.wait` with a timeout polls, and would notice the exit up to 50 ms late.
        waiter = threading.Thread(target=self._process.wait, daemon=True)
        waiter.start()
        waiter.join(seconds)
        status = self._process.returncode
        self.kill()
        output, errors = (os.pread(file.fileno(), self._most, 0) for file in self._files)
        overflowed = max(len(output), len(errors)) >= self._most
        return ExitResult(
            status, output.decode(errors="replace"), errors.decode(errors="replace"), overflowed
        )

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


@dataclass(frozen=True)
class Sandbox:
    seconds: float
    memory_mb: int
    """For each process."""
    processes: int
    """Threads count too."""
    output_mb: float
    """For each of standard output, standard error and any file."""
    packages: bool
    """Whether those that are installed beside Burnish can be imported."""
    unsafe: bool
    """Without bubblewrap."""

    def require(self, where: str) -> None:
        """Refuse if programs cannot be run this way. `where` starts the message."""
        if problem := _problem(self):
            remedy = (
                "Raise its limits."
                if self.unsafe
                else "Install bubblewrap 0.7 or newer, and let it make namespaces. Or, to run what "
                "the model writes with all your own rights, set the option unsafe_no_sandbox=true."
            )
            raise UserError(f"{where} has no sandbox to run code in: {problem}. {remedy}")

    def run(self, source: str, stdin: str = "", echo: bool = False) -> ExitResult:
        with self.start(["script"], {"source": source, "echo": echo}, stdin) as running:
            return running.finish(self.seconds)

    @contextmanager
    def start(
        self,
        modules: Sequence[str],
        arguments: Mapping[str, Any],
        stdin: str = "",
        descriptors: Sequence[int] = (),
        limit_cpu: bool = True,
    ) -> Iterator[SandboxProcess]:
        """Load `modules` of `inside`, and call the last one's `main`.

        A server that outlives one call passes `limit_cpu=False`, and limits its children instead.
        """
        most = int(self.output_mb * _MEGABYTE)
        with ExitStack() as stack:
            job, given, *printed = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(4))
            job.write(json.dumps(self._job(modules, arguments, limit_cpu)).encode())
            given.write(stdin.encode(errors="replace"))
            job.seek(0)
            given.seek(0)
            home = stack.enter_context(_scratch()) if self.unsafe else "/tmp"
            python = [bubblewrap.PYTHON, "-SBPc", _source("boot"), str(job.fileno())]
            process = subprocess.Popen(
                [*self._wrapper(), *python],
                stdin=given,
                stdout=printed[0],
                stderr=printed[1],
                pass_fds=(job.fileno(), *descriptors),
                cwd=home,
                env=_ENVIRONMENT | {"HOME": home, "TMPDIR": home},
                start_new_session=True,
            )
            running = SandboxProcess(process, printed, most)
            stack.callback(running.kill)
            yield running

    @property
    def _as_root(self) -> bool:
        return not self.unsafe and os.geteuid() == 0

    @property
    def _path(self) -> list[str]:
        user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        return [*user, *site.getsitepackages()] if self.packages else []

    def _wrapper(self) -> list[str]:
        if self.unsafe:
            return []
        return bubblewrap.command(
            bubblewrap.find() or "bwrap", _SCRATCH_BYTES, self._path, self._as_root
        )

    def _job(
        self, modules: Sequence[str], arguments: Mapping[str, Any], limit_cpu: bool
    ) -> dict[str, Any]:
        limits = {
            "RLIMIT_AS": self.memory_mb * _MEGABYTE,
            "RLIMIT_FSIZE": int(self.output_mb * _MEGABYTE),
            "RLIMIT_NOFILE": 256,
            "RLIMIT_CORE": 0,
        }
        if limit_cpu:  # This ends the program even if Burnish is killed first.
            limits["RLIMIT_CPU"] = int(self.seconds * self.processes) + 1
        if not self.unsafe:  # outside a sandbox, all of the user's processes would count
            limits["RLIMIT_NPROC"] = self.processes + (not self._as_root)
        return {
            "user": _spare_user() if self._as_root else None,
            "limits": limits,
            "path": self._path,
            "modules": [(f"burnish.sandbox.inside.{name}", _source(name)) for name in modules],
            "arguments": arguments,
        }


def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def _spare_user() -> int:
    """A container may map only the first 65,536 numbers."""
    mapped = Path("/proc/self/uid_map").read_text().split()
    whole = mapped[0] == "0" and int(mapped[2]) >= _UNUSED_USERS.stop
    return secrets.choice(_UNUSED_USERS if whole else range(61184, 65520))


@cache
def _source(module: str) -> str:
    return (Path(__file__).with_name("inside") / f"{module}.py").read_text(encoding="utf-8")


def _problem(jail: Sandbox) -> str | None:
    if not jail.unsafe and not bubblewrap.find():
        return "`bwrap` is not installed"
    with jail.start(["script"], {"source": "import decimal; 6 * 7", "echo": True}) as running:
        ending = running.finish(60)
    if ending.output.strip() == "42":
        return None
    return f"Python did not start in it ({ending.errors.strip().rpartition(chr(10))[2][:200]})"
