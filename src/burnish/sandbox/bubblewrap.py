"""The command that starts Python in namespaces of its own, seeing only what it needs to run."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
"""Outside any virtual environment."""

_SYSTEM = [
    *(f"{top}/{name}" for top in ("/usr", "") for name in ("bin", "lib", "lib64", "libexec")),
    "/etc/ld.so.cache",
]


def find() -> str | None:
    return shutil.which("bwrap")


def command(program: str, scratch_bytes: int, shown: Iterable[str], as_root: bool) -> list[str]:
    """To put before a command. There is no /proc, and only /tmp and /dev/shm can be written.

    `as_root` leaves the command able to give up being root, which it must do at once: the limit on
    processes does not hold for root, even under another number in a user namespace.
    """
    words = [program, "--die-with-parent", "--cap-drop", "ALL"]
    words += [f"--unshare-{kind}" for kind in ("ipc", "pid", "net", "uts", "cgroup-try")]
    words += ["--hostname", "sandbox"]
    if as_root:
        words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        words.append("--unshare-user")
    words += ["--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        words += ["--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", scratch]
    python = (PYTHON, f"{sys.base_prefix}/lib", sysconfig.get_path("stdlib"))
    made: set[Path] = {Path("/"), Path("/tmp")}
    for path in map(Path, dict.fromkeys((*_SYSTEM, *python, *shown))):
        if not path.exists() or any(
            path.is_relative_to(top) for top in _SYSTEM if top != str(path)
        ):
            continue
        for parent in reversed(path.parents):  # else they would be closed to all but their owner
            if parent not in made:
                made.add(parent)
                words += ["--dir", str(parent)]
        words += ["--ro-bind", str(path), str(path)]
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
