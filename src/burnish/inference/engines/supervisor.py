"""A script that runs an engine's command, and then kills every process that the engine started.

It stops the engine when stdin closes, which also happens if the parent worker is killed.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

_GRACE_SECONDS = 10


def supervise(command: list[str]) -> int:
    """Run `command` until it exits or stdin closes. Returns its exit status, as a shell would."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    engine = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        while engine.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
    finally:
        engine.terminate()
        with suppress(subprocess.TimeoutExpired):
            engine.wait(_GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(engine.pid, signal.SIGKILL)
    status = engine.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
