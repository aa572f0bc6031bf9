"""Builds the `bwrap` command that isolates Python in new namespaces, with minimal file access."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
"""The base interpreter, outside any virtual environment."""

_SYSTEM_PATHS = [
    *(f"{top}/{name}" for top in ("/usr", "") for name in ("bin", "lib", "lib64", "libexec")),
    "/etc/ld.so.cache",
]


def find_executable() -> str | None:
    """Return the path of `bwrap`, or None if it is not installed."""
    return shutil.which("bwrap")


def build_command(
    program: str, scratch_bytes: int, readable: Iterable[str], as_root: bool
) -> list[str]:
    """Build the `bwrap` arguments to put before a command. `readable` paths are mounted read-only.

    The sandbox has no /proc, and only /tmp and /dev/shm are writable.

    With `as_root`, the command keeps the capabilities to change its user, and must drop root at
    once. The process limit does not apply to root, even under another id in a user namespace.
    """
    argv = [program, "--die-with-parent", "--cap-drop", "ALL"]
    argv += [f"--unshare-{kind}" for kind in ("ipc", "pid", "net", "uts", "cgroup-try")]
    argv += ["--hostname", "sandbox"]
    if as_root:
        argv += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        argv.append("--unshare-user")
    argv += ["--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        argv += ["--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", scratch]
    python = (PYTHON, f"{sys.base_prefix}/lib", sysconfig.get_path("stdlib"))
    created: set[Path] = {Path("/"), Path("/tmp")}
    for path in map(Path, dict.fromkeys((*_SYSTEM_PATHS, *python, *readable))):
        if not path.exists() or any(
            path.is_relative_to(top) for top in _SYSTEM_PATHS if top != str(path)
        ):
            continue
        # Create the parent folders explicitly, or only their owner could enter them.
        for parent in reversed(path.parents):
            if parent not in created:
                created.add(parent)
                argv += ["--dir", str(parent)]
        argv += ["--ro-bind", str(path), str(path)]
    return [*argv, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
