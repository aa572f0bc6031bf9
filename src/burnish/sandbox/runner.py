"""`Sandbox` runs a Python program under bubblewrap and resource limits, and collects its result."""

import json
import os
import secrets
import shutil
import site
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from burnish.child_process import ProcessGroup
from burnish.errors import UserError

_MEGABYTE = 2**20
_SCRATCH_BYTES = 64 * _MEGABYTE
_UNUSED_USERS = range(2**30, 2**30 + 2**24)
"""The user ids that sandboxes run as when Burnish runs as root. Each sandbox picks its own id,
because the process limit is per user."""
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
"""The base interpreter, outside any virtual environment."""
_SYSTEM_PATHS = [
    *(f"{top}/{name}" for top in ("/usr", "") for name in ("bin", "lib", "lib64", "libexec")),
    "/etc/ld.so.cache",
]


class ExitResult(NamedTuple):
    """The exit status and captured output of a sandboxed program."""

    status: int | None
    """The exit status, or None if the program timed out."""
    output: str
    errors: str
    overflowed: bool
    """Whether standard output or standard error reached the size limit."""


class SandboxProcess:
    """A running sandboxed program, whose output goes to temporary files."""

    def __init__(self, process: ProcessGroup, files: Sequence[IO[bytes]], max_bytes: int):
        self._process = process
        self._files = files
        self._max_bytes = max_bytes

    def finish(self, seconds: float) -> ExitResult:
        """Wait up to `seconds` for the program to exit, then kill it and all its children."""
        # `Popen.wait` with a timeout polls, and would notice the exit up to 50 ms late.
        waiter = threading.Thread(target=self._process.leader.wait, daemon=True)
        waiter.start()
        waiter.join(seconds)
        status = self._process.leader.returncode
        self._process.kill()
        output, errors = (os.pread(file.fileno(), self._max_bytes, 0) for file in self._files)
        overflowed = max(len(output), len(errors)) >= self._max_bytes
        return ExitResult(
            status, output.decode(errors="replace"), errors.decode(errors="replace"), overflowed
        )


@dataclass(frozen=True)
class Sandbox:
    """A set of resource limits under which Python programs can be run."""

    seconds: float
    memory_mb: int
    """The limit on each process's address space."""
    processes: int
    """The limit on processes and threads together."""
    output_mb: float
    """The limit on the size of standard output, of standard error, and of each written file."""
    packages: bool
    """Whether the program can import the packages that are installed beside Burnish."""
    unsafe: bool
    """Whether to run without bubblewrap, and so without isolation."""

    def require(self, where: str) -> None:
        """Raise `UserError` unless the sandbox can run a program. `where` starts the message."""
        if problem := _find_problem(self):
            remedy = (
                "Raise its limits."
                if self.unsafe
                else "Install bubblewrap 0.7 or newer, and allow it to create namespaces. Or, to "
                "run model-written code with all your user's permissions, set the option "
                "unsafe_no_sandbox=true."
            )
            raise UserError(f"{where} has no sandbox to run code in: {problem}. {remedy}")

    def run(self, source: str, stdin: str = "", echo: bool = False) -> ExitResult:
        """Run the program `source`. With `echo`, print the value of its last expression."""
        with self.start(["script"], {"source": source, "echo": echo}, stdin) as program:
            return program.finish(self.seconds)

    @contextmanager
    def start(
        self,
        modules: Sequence[str],
        arguments: Mapping[str, Any],
        stdin: str = "",
        descriptors: Sequence[int] = (),
        limit_cpu: bool = True,
    ) -> Iterator[SandboxProcess]:
        """Start a sandbox that loads `modules` from `inside/`, and calls the last one's `main`.

        `arguments` are passed to `main` as JSON, and the process inherits the file `descriptors`. A
        server that outlives one call passes `limit_cpu=False`, and limits its children instead.
        """
        max_bytes = int(self.output_mb * _MEGABYTE)
        with ExitStack() as stack:
            spec_file, stdin_file, *output_files = (
                stack.enter_context(tempfile.TemporaryFile()) for _ in range(4)
            )
            spec_file.write(json.dumps(self._build_spec(modules, arguments, limit_cpu)).encode())
            stdin_file.write(stdin.encode(errors="replace"))
            spec_file.seek(0)
            stdin_file.seek(0)
            if self.unsafe:
                home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                bwrap = []
            else:
                home, bwrap = "/tmp", _bwrap_command(self._import_paths, self._as_root)
            python = [_PYTHON, "-SBPc", _source("boot"), str(spec_file.fileno())]
            process = ProcessGroup(
                [*bwrap, *python],
                stdin=stdin_file,
                stdout=output_files[0],
                stderr=output_files[1],
                pass_fds=(spec_file.fileno(), *descriptors),
                cwd=home,
                env=_ENVIRONMENT | {"HOME": home, "TMPDIR": home},
            )
            stack.callback(process.kill)
            yield SandboxProcess(process, output_files, max_bytes)

    @property
    def _as_root(self) -> bool:
        return not self.unsafe and os.geteuid() == 0

    @property
    def _import_paths(self) -> list[str]:
        user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        return [*user, *site.getsitepackages()] if self.packages else []

    def _build_spec(
        self, modules: Sequence[str], arguments: Mapping[str, Any], limit_cpu: bool
    ) -> dict[str, Any]:
        """Build the JSON spec that `inside/boot.py` reads."""
        limits = {
            "RLIMIT_AS": self.memory_mb * _MEGABYTE,
            "RLIMIT_FSIZE": int(self.output_mb * _MEGABYTE),
            "RLIMIT_NOFILE": 256,
            "RLIMIT_CORE": 0,
        }
        if limit_cpu:  # This ends the program even if Burnish is killed first.
            limits["RLIMIT_CPU"] = int(self.seconds * self.processes) + 1
        # Outside a sandbox, all of the user's other processes would count toward the limit.
        if not self.unsafe:
            limits["RLIMIT_NPROC"] = self.processes + (not self._as_root)
        return {
            "user": _pick_unused_user() if self._as_root else None,
            "limits": limits,
            "path": self._import_paths,
            "modules": [(f"burnish.sandbox.inside.{name}", _source(name)) for name in modules],
            "arguments": arguments,
        }


def _pick_unused_user() -> int:
    """Pick a random user id for a sandbox, from a range that accounts do not normally use.

    The range is below 65,536 if the user namespace does not map `_UNUSED_USERS`, as in some
    containers.
    """
    mapped = Path("/proc/self/uid_map").read_text().split()
    fully_mapped = mapped[0] == "0" and int(mapped[2]) >= _UNUSED_USERS.stop
    return secrets.choice(_UNUSED_USERS if fully_mapped else range(61184, 65520))


@cache
def _source(module: str) -> str:
    return (Path(__file__).with_name("inside") / f"{module}.py").read_text(encoding="utf-8")


def _find_problem(sandbox: Sandbox) -> str | None:
    """Run a trial program. Returns why the sandbox does not work, or None if it does."""
    if not sandbox.unsafe and not shutil.which("bwrap"):
        return "`bwrap` is not installed"
    with sandbox.start(["script"], {"source": "import decimal; 6 * 7", "echo": True}) as program:
        result = program.finish(60)
    if result.output.strip() == "42":
        return None
    return f"Python did not start in it ({result.errors.strip().rpartition(chr(10))[2][:200]})"


def _bwrap_command(readable: Iterable[str], as_root: bool) -> list[str]:
    """Build the `bwrap` arguments to put before a command. `readable` paths are mounted read-only.

    The sandbox has no /proc, and only /tmp and /dev/shm are writable.

    With `as_root`, the command keeps the capabilities to change its user, and must drop root at
    once. A user namespace is not enough then, because Linux does not apply the process limit to
    root, even if the namespace maps root to another id.
    """
    argv = [shutil.which("bwrap") or "bwrap", "--die-with-parent", "--cap-drop", "ALL"]
    argv += [f"--unshare-{kind}" for kind in ("ipc", "pid", "net", "uts", "cgroup-try")]
    argv += ["--hostname", "sandbox"]
    if as_root:
        argv += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        argv.append("--unshare-user")
    argv += ["--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        argv += ["--perms", "1777", "--size", str(_SCRATCH_BYTES), "--tmpfs", scratch]
    python = (_PYTHON, f"{sys.base_prefix}/lib", sysconfig.get_path("stdlib"))
    created: set[Path] = {Path("/"), Path("/tmp")}
    for path in map(Path, dict.fromkeys((*_SYSTEM_PATHS, *python, *readable))):
        mounted = any(path.is_relative_to(top) for top in _SYSTEM_PATHS if top != str(path))
        if mounted or not path.exists():
            continue
        # Create the parent folders explicitly, or only their owner could enter them.
        for parent in reversed(path.parents):
            if parent not in created:
                created.add(parent)
                argv += ["--dir", str(parent)]
        argv += ["--ro-bind", str(path), str(path)]
    return [*argv, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
