"""Starts a Python child process that talks to its parent over a socket pair.

Local model workers and reward workers both start this way. `multiprocessing` would import the
user's main script again in the child, and cannot give it its own environment or session.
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

_BOOTSTRAP = """
import json, os, pkgutil, sys
from multiprocessing.connection import Connection
sys.path[:], main, descriptor = json.loads(sys.argv.pop())
os.set_inheritable(descriptor, False)
pkgutil.resolve_name(main)(Connection(descriptor))
"""
_WATCHDOG = (
    "(while kill -0 $PPID && kill -0 $$; do sleep 1; done; kill -KILL -$$) >/dev/null 2>&1 & "
    'exec "$@"'
)


def with_watchdog(command: Sequence[str]) -> list[str]:
    """Wrap a command so that its process group is killed once it or this process has ended.

    This covers a training process that is killed, and so cannot end its children itself. Start the
    result in a new session.
    """
    return ["/bin/sh", "-c", _WATCHDOG, "sh", *command]


class ChildProcess:
    """A Python subprocess that calls the module-level function `main` with a socket to its parent.

    `connection` is the parent's end. The subprocess leads a new session, so Ctrl-C does not reach
    it, and its children are killed with it.
    """

    def __init__(
        self, main: Callable[[Connection], None], environment: Mapping[str, str] | None = None
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            given = [
                list(map(str, sys.path)),
                f"{main.__module__}:{main.__name__}",
                theirs.fileno(),
            ]
            self._process = subprocess.Popen(
                [sys.executable, "-uPc", _BOOTSTRAP, json.dumps(given)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is reserved for the command's results.
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self._killed = False

    def is_running(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> int:
        """Kill the process and its children, and return its exit status."""
        if not self._killed:  # Kill only once, since the process id may later be reused.
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()
