"""Real servers as processes of the test's own, with no network but the loopback."""

import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from burnish.agents.running import kill_process_tree

EXAMPLES = Path(__file__).parents[2] / "deploy"


def require_loopback_only():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use this test's `make` target"


@contextmanager
def serving(folder, *command):
    """Its output goes to a file of its name."""
    require_loopback_only()
    with (folder / f"{command[0]}.log").open("w") as log:
        server = subprocess.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log)
    try:
        yield server
    finally:
        kill_process_tree(server.pid)
        server.wait()


def run(*command, given=None, check=True):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
