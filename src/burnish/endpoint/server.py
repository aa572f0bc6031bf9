"""`Endpoint`: the HTTP server, which gives each session its own URL and API key."""

import asyncio
import itertools
import resource
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self

import uvicorn

from burnish.endpoint.app import App, OpenSession
from burnish.endpoint.protocol import ChatSession
from burnish.endpoint.response_store import ResponseStore

_BACKLOG = 8192
"""The listen backlog. It is large, as connections queue up while another thread holds the GIL."""
_KEEP_ALIVE_SECONDS = 900
"""How long the server keeps an idle connection open. Clients close theirs sooner, so the server
never closes a connection just as a client sends a request on it."""
_OPEN_FILES = 65536
_SHUTDOWN_SECONDS = 2


class Access(NamedTuple):
    """What a client needs to reach one session."""

    base_url: str
    api_key: str


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Leave the process's logging as it is."""


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the program that owns the process."""
        yield


class Endpoint:
    """A running server. Use it only on the event loop that started it."""

    def __init__(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{host}:{port}"
        self._app, self._numbers = App(), itertools.count()
        config = _Config(
            self._app,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    @classmethod
    async def start(cls, port: int = 0) -> Self:
        """Listen on the loopback at `port`, or at a free one if it is 0. May raise `OSError`."""
        _raise_open_file_limit()
        listener = socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
        # Connections inherit this. Without it, a response's body waits 40 ms after its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(listener)

    @contextmanager
    def open(
        self,
        session: ChatSession,
        api_key: str | None = None,
        at_root: bool = False,
        stored_bytes: int = 4 * 2**20,
    ) -> Iterator[Access]:
        """Serve `session` until the block ends. Its requests that are still in flight then fail.

        The key is random unless one is given. With `at_root`, the URL's path is just `/v1`.
        `stored_bytes` limits the responses that are kept for `previous_response_id`.
        """
        path = "" if at_root else f"/s{next(self._numbers)}"
        api_key = api_key or f"sk-{secrets.token_hex(24)}"
        opened = OpenSession(session, api_key, ResponseStore(stored_bytes))
        self._app.sessions[path] = opened
        try:
            yield Access(f"{self.url}{path}/v1", api_key)
        finally:
            del self._app.sessions[path]
            opened.expire()

    async def stop(self) -> None:
        """Fail all requests in flight, and close the port and all connections."""
        for opened in self._app.sessions.values():
            opened.expire()
        self._server.should_exit = True
        await self._serving


def _raise_open_file_limit() -> None:
    """Raise the soft limit on open files to `_OPEN_FILES`, or as far as is allowed.

    Each connection takes one file descriptor, or two if the client is in this process.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError):  # macOS has a lower limit than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
