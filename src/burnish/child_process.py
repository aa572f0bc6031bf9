"""Starts and stops child processes: workers, inference engines, and the user's own programs.

Each child leads a new session, so Ctrl-C does not reach it, and its own children end with it.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

_BOOTSTRAP = """
import json, os, pkgutil, sys
from multiprocessing.connection import Connection
sys.path[:], main, descriptor = json.loads(sys.argv.pop())
os.set_inheritable(descriptor, False)
pkgutil.resolve_name(main)(Connection(descriptor))
"""
# `runs` also reads /proc, because `kill -0` succeeds on a zombie process, and a container may have
# no init process to reap zombies.
_WATCHDOG = """
runs() { kill -0 $1 && ! grep -qs '^State:.Z' /proc/$1/status; }
grace=$1; shift
(
    while runs $PPID && runs $$; do sleep 1; done
    kill -TERM $$
    while [ $((grace -= 1)) -ge 0 ] && runs $$; do sleep 1; done
    kill -KILL -$$
) >/dev/null 2>&1 &
exec "$@"
"""


def with_watchdog(command: Sequence[str], grace_seconds: int = 0) -> list[str]:
    """Wrap a command so that its process group is killed when the command or this process ends.

    This works even if this process is killed, and so cannot stop its children itself. The command
    then gets SIGTERM, and has `grace_seconds` to exit. Start the wrapped command in a new session.
    """
    return ["/bin/sh", "-c", _WATCHDOG, "sh", str(grace_seconds), *command]


def kill_process_group(leader: int) -> None:
    """Kill every process that is left in the group of the process `leader`."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


class ProcessGroup:
    """A subprocess and the processes that it starts. `options` are those of `subprocess.Popen`."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self.leader = subprocess.Popen(command, start_new_session=True, **options)
        self._killed = False

    def is_running(self) -> bool:
        return self.leader.poll() is None

    def kill(self, grace_seconds: float = 0) -> int:
        """Kill the whole group, and return the leader's exit status.

        With `grace_seconds`, the leader first gets SIGTERM and that long to exit.
        """
        if not self._killed:  # Kill only once, since the process id may later be reused.
            self._killed = True
            if grace_seconds:
                self.leader.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self.leader.wait(grace_seconds)
            kill_process_group(self.leader.pid)
        return self.leader.wait()


class ChildProcess(ProcessGroup):
    """A Python subprocess that calls the module-level function `main` with a socket to its parent.

    `connection` is the parent's end of the socket. `multiprocessing` is not used, because it would
    import the user's main script again in the child, and cannot give the child its own environment
    or session.
    """

    def __init__(
        self, main: Callable[[Connection], None], environment: Mapping[str, str] | None = None
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            name = f"{main.__module__}:{main.__name__}"
            given = json.dumps([list(map(str, sys.path)), name, theirs.fileno()])
            super().__init__(
                [sys.executable, "-uPc", _BOOTSTRAP, given],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is reserved for the command's results.
                pass_fds=[theirs.fileno()],
                env=environment,
            )
        self.connection = Connection(ours.detach())
