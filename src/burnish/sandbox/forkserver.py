"""A long-lived sandbox that imports a library once, and forks a new process for each call."""

import json
import pickle
import socket
import threading
import weakref
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

from burnish.sandbox.runner import Sandbox

_STARTUP_SECONDS = 300

# bubblewrap exits when the thread that started it does, so threads cannot share a server.
_thread = threading.local()


class StartupError(Exception):
    """The fork server could not load a function. This happens before any call is made to it."""


class CallAborted(Exception):
    """The sandboxed process that ran a call ended without a result."""


class CallFailed(Exception):
    """The sandboxed function raised an exception, whose type and text are the message."""


class ForkServer:
    """The client of a sandboxed server that runs each function call in a new child process.

    `module` names the file in `burnish/sandbox/inside` that defines the server's functions.
    Use `fork_server` to get an instance.
    """

    def __init__(self, sandbox: Sandbox, module: str) -> None:
        self._sandbox = sandbox
        self._clean = True
        self._stack = ExitStack()
        # This also runs when the owning thread or the interpreter exits.
        self.close = weakref.finalize(self, self._stack.close)
        host_end, server_end = socket.socketpair()
        self._connection = self._stack.enter_context(Connection(host_end.detach()))
        with server_end:
            settings = {
                "descriptor": server_end.fileno(),
                "seconds": sandbox.seconds,
                "scratch": ["."] if sandbox.unsafe else ["/tmp", "/dev/shm"],
            }
            self._process = self._stack.enter_context(
                sandbox.start(
                    ["forking", module], settings, "", [server_end.fileno()], limit_cpu=False
                )
            )

    @property
    def usable(self) -> bool:
        """Whether the server is running, and no earlier call has changed its state."""
        # An idle connection becomes readable only when the server dies.
        return self._clean and not self._connection.poll()

    def prepare(self, name: str) -> None:
        """Load the function `name` in the server if it is not loaded. Raises `StartupError`."""
        try:
            self._exchange(name, b"", _STARTUP_SECONDS)
        except (EOFError, OSError):
            errors = self._process.finish(0).errors.strip()
            self.close()
            raise StartupError(errors.rpartition("\n")[2][:300] or "it gave no reply") from None

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a prepared function in a new process, and return its result.

        Raises `TimeoutError`, `CallAborted`, or `CallFailed`.
        The result comes back as JSON, because a model's code may have written it.
        """
        request = pickle.dumps(arguments)
        try:
            reply = self._exchange(name, request, self._sandbox.seconds)
            self._clean = bool(reply[0])
            result = json.loads(reply[1:])
        except (EOFError, ConnectionError, ValueError, RecursionError):
            raise CallAborted("its process ended without a result") from None
        finally:
            if not self._clean:
                self.close()
        match result:
            case {"value": value}:
                return value
            case {"error": str(message)}:
                raise CallFailed(message)
        raise CallAborted("its process gave a malformed result")

    def _exchange(self, name: str, arguments: bytes, seconds: float) -> bytes:
        self._clean = False  # After an interruption, a late reply must not answer the next request.
        self._connection.send_bytes(name.encode() + b"\n" + arguments)
        if not self._connection.poll(seconds):
            raise TimeoutError
        reply = self._connection.recv_bytes()
        self._clean = True
        return reply


def fork_server(sandbox: Sandbox, module: str) -> ForkServer:
    """Return this thread's server for `module`, and start one if there is none that is usable."""
    servers: dict[tuple[Sandbox, str], ForkServer] = vars(_thread).setdefault("servers", {})
    if (sandbox, module) not in servers or not servers[sandbox, module].usable:
        servers[sandbox, module] = ForkServer(sandbox, module)
    return servers[sandbox, module]
