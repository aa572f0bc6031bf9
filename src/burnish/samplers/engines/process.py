"""An engine's process, beside a worker. It ends when the worker does, however that ends."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from burnish.errors import UserError

_KEEPER = Path(__file__).with_name("keeper.py")
_LINES_SHOWN = 15


class EngineProcess:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], address: str, log: Path
    ) -> None:
        """It is told to listen on a free port of `address`."""
        beside = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        if not (program := shutil.which(os.path.expanduser(command[0]), path=beside)):  # noqa: PTH111
            raise UserError(
                f"There is no `{command[0]}` on {socket.gethostname()}. Install the engine, or "
                "give its `engine.command`, or attach to a running one with `engine.urls`."
            )
        port = free_port(address)
        self._url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        self._log = log
        log.parent.mkdir(exist_ok=True)
        whole = [program, *command[1:], "--host", address, "--port", str(port)]
        with log.open("ab") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", _KEEPER, *whole],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**os.environ, **environment},
                start_new_session=True,
            )

    def url(self) -> str:
        return self._url

    def why_ended(self) -> str | None:
        if (status := self._keeper.poll()) is None:
            return None
        lines = self._log.read_text(encoding="utf-8", errors="replace").splitlines()
        return "\n".join(
            [f"it ended with status {status}. {self._log} ends:", *lines[-_LINES_SHOWN:]]
        )

    def stop(self) -> None:
        self._keeper.communicate()


def free_port(address: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return probe.getsockname()[1]
