"""The tools of an MCP server, which is reached over stdio or streamable HTTP.

Each episode has its own session, unless the server is `shared`. A session is opened on first use,
and again if the server dies or hangs. It is closed at the end of its episode, or else at the end of
`closing_mcp_servers` or of the process. Results are read in their wire format, which is the same in
versions 1 and 2 of the `mcp` library.
"""

import asyncio
import os
import shlex
import shutil
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from burnish.chat.literals import to_text
from burnish.child_process import with_watchdog
from burnish.config.env import McpServerConfig
from burnish.envs.schemas import make_tool_schema, remove_titles
from burnish.envs.tools import ServerLost, ToolError
from burnish.errors import UserError, did_you_mean, first_line, import_extra
from burnish.plugins.awaiting import pause_timeout, run_coroutine
from burnish.redaction import public_name, redact_settings
from burnish.types import ToolSchema

_START_SECONDS = 120.0
_PROBE_SECONDS = 10.0
"""How long a server has to show that it is alive, after a failed call."""
_HEARTBEAT_SECONDS = 10.0

_Request = Callable[[Any], Awaitable[Any]]
"""Sends one request through an `mcp.ClientSession`."""

_cleanups: ContextVar[ExitStack] = ContextVar("mcp_cleanups")


@contextmanager
def closing_mcp_servers() -> Iterator[None]:
    """On exit, disconnect from the servers that this block has used, and end their processes."""
    with ExitStack() as stack:
        stack.callback(_cleanups.reset, _cleanups.set(stack))
        yield


@dataclass(frozen=True)
class McpTool:
    """One tool of an MCP server. The server validates the arguments."""

    name: str
    schema: ToolSchema
    server: "McpServer"
    shows_images: bool

    def call(
        self, arguments: Mapping[str, Any], episode: object = None
    ) -> str | list[dict[str, Any]]:
        """Call the tool in the session of `episode`, which may be any hashable object.

        Returns the result as text, or as a message's parts if it has images to show.
        """
        result = self.server.request(methodcaller("call_tool", self.name, dict(arguments)), episode)
        if result.get("isError"):
            raise ToolError(format_result(result))
        blocks = result.get("content") or ()
        if self.shows_images and any(block["type"] == "image" for block in blocks):
            return list(map(_to_part, blocks))
        return format_result(result)


def _to_part(block: Mapping[str, Any]) -> dict[str, Any]:
    if block["type"] == "image":
        return {"type": "image", "image": f"data:{block['mimeType']};base64,{block['data']}"}
    return {"type": "text", "text": format_result({"content": [block]})}


def format_result(result: Mapping[str, Any]) -> str:
    """Return the result of an MCP tool call as text. A note takes the place of binary content."""
    parts = []
    for block in result.get("content") or ():
        item = block.get("resource") or block
        if item.get("text") is not None:
            parts.append(item["text"])
        elif block["type"] == "resource_link":
            parts.append(block["uri"])
        else:
            parts.append(f"[{item.get('mimeType') or block['type']} content is not shown]")
    return "\n".join(parts) if parts else to_text(result.get("structuredContent") or "")


class McpServer:
    """A thread-safe client for one MCP server. Each call has a time limit of `seconds`."""

    def __init__(self, config: McpServerConfig, seconds: float) -> None:
        import_extra("mcp", "mcp", "`env.tools`: an MCP server")
        name = config.url or shlex.join(redact_settings(config.command))
        self._where = f"The MCP server `{public_name(name)}`"
        self._config, self._seconds = config, seconds
        self._slots = threading.Semaphore(config.concurrency)
        self._connections: dict[object, list[_Connection]] = {}
        """Each episode's connections, of which only the last may be open.

        A `shared` server has all its connections under the key None.
        """
        self._closed = False
        if cleanups := _cleanups.get(None):
            cleanups.callback(lambda: run_coroutine(self._close()))

    def list_tools(self) -> list[McpTool]:
        """Connect to the server, and return the tools that the config allows."""
        config, path = self._config, self._config.env.get("PATH", os.environ.get("PATH"))
        if not config.url and not shutil.which(config.command[0], path=path):
            raise UserError(f"{self._where} cannot start: there is no `{config.command[0]}`.")
        try:
            listed = {tool["name"]: tool for tool in self._list_pages()}
        except Exception as error:
            problem = f"{self._where} did not list its tools: {first_line(error)}."
            raise UserError(str(error) if isinstance(error, ServerLost) else problem) from None
        if not listed:
            raise UserError(f"{self._where} has no tools.")
        if missing := [name for name in config.allowed_tools if name not in listed]:
            hint = did_you_mean(missing[0], listed)
            raise UserError(f"{self._where} has no tool `{missing[0]}`. {hint}")
        tools = []
        # The names are sorted, so that the prompt does not depend on the server's order.
        for name in dict.fromkeys(config.allowed_tools or sorted(listed)):
            parameters = remove_titles(listed[name]["inputSchema"])
            schema = make_tool_schema(name, listed[name].get("description"), parameters)
            tools.append(McpTool(name, schema, self, config.images))
        return tools

    def request(self, send: _Request, episode: object = None) -> dict[str, Any]:
        """Send a request and return its result. Raises `ServerLost` if the server is gone."""
        with ExitStack() as stack:
            # Waiting for a slot, or for the server to start, does not count toward the timeout.
            with pause_timeout():
                stack.enter_context(self._slots)
                connection = run_coroutine(self._connect(None if self._config.shared else episode))
            result = run_coroutine(self._send(connection, send))
        return result.model_dump(mode="json", by_alias=True)

    def end_session(self, episode: object) -> None:
        """Close an episode's session, and wait for its server process to exit, if it has one."""
        if episode in self._connections:
            with pause_timeout():
                run_coroutine(self._disconnect(episode))

    def _list_pages(self) -> Iterator[dict[str, Any]]:
        from mcp.types import PaginatedRequestParams

        params = None
        while True:
            page = self.request(methodcaller("list_tools", params=params))
            yield from page["tools"]
            if not page["nextCursor"]:
                return
            params = PaginatedRequestParams(cursor=page["nextCursor"])

    async def _connect(self, episode: object) -> "_Connection":
        """Return the episode's open connection, or else make a new one."""
        if self._closed:
            raise ServerLost(f"{self._where} has been closed.")
        connections = self._connections.setdefault(episode, [])
        if not (connections and connections[-1].is_open):
            connections.append(_Connection(self._config))
        connection = connections[-1]
        try:
            await connection.wait_until_ready()
        except Exception as error:
            connection.close()
            raise ServerLost(f"{self._where} did not connect: {_describe(error)}.") from None
        return connection

    async def _send(self, connection: "_Connection", send: _Request) -> Any:
        try:
            return await connection.send(send, self._seconds)
        except Exception as error:
            if await connection.probe():  # The server is alive, so only this call has failed.
                raise ToolError(_describe(error)) from None
            raise ServerLost(f"{self._where} stopped answering: {_describe(error)}.") from None

    async def _close(self) -> None:
        self._closed = True
        await asyncio.gather(*map(self._disconnect, self._connections))

    async def _disconnect(self, episode: object) -> None:
        connections = self._connections.get(episode, [])
        for connection in connections:
            connection.close()
        await asyncio.gather(*(x.task for x in connections), return_exceptions=True)
        self._connections.pop(episode, None)


class _Connection:
    """One session with a server.

    One asyncio task owns it, because `mcp`'s contexts must exit in the task that entered them.
    """

    def __init__(self, config: McpServerConfig) -> None:
        self._session: Any = None
        self._ready = asyncio.Event()
        self.task = asyncio.create_task(self._hold(config))

    @property
    def is_open(self) -> bool:
        return not (self.task.done() or self.task.cancelling())

    def close(self) -> None:
        if self.is_open:  # Canceling twice would interrupt the shutdown of the server's process.
            self.task.cancel()

    async def wait_until_ready(self) -> None:
        await self._while_open(self._ready.wait(), _START_SECONDS)

    async def send(self, send: _Request, seconds: float) -> Any:
        return await self._while_open(send(self._session), seconds)

    async def probe(self) -> bool:
        """Return whether the server still answers. If it does not, close the connection."""
        try:
            await self.send(lambda session: session.list_tools(), _PROBE_SECONDS)
        except Exception:
            self.close()
            return False
        return True

    async def _while_open(self, awaitable: Awaitable[Any], seconds: float) -> Any:
        """Await `awaitable` for up to `seconds`, and raise an error if the connection closes first.

        The `mcp` library would leave a request waiting forever after its transport fails.
        """
        call = asyncio.ensure_future(awaitable)
        await asyncio.wait([call, self.task], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if call.done() and not call.cancelled():
            return call.result()
        call.cancel()
        if not self.task.done():
            raise TimeoutError(f"no answer within {seconds:g} s")
        raise (not self.task.cancelled() and self.task.exception()) or ConnectionError("closed")

    async def _hold(self, config: McpServerConfig) -> None:
        from mcp import ClientSession, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client
        from mcp.shared._httpx_utils import create_mcp_http_client

        async with AsyncExitStack() as stack:
            transport: Any
            if config.url:
                client = await stack.enter_async_context(create_mcp_http_client(config.headers))
                transport = streamable_http_client(config.url, http_client=client)
            else:
                program, *arguments = with_watchdog(config.command)
                process = StdioServerParameters(command=program, args=arguments, env=config.env)
                # A notebook's `sys.stderr` has no file descriptor for the process to inherit.
                transport = stdio_client(process, sys.__stderr__ or sys.stderr)
            read, write, *_ = await stack.enter_async_context(transport)
            self._session = await stack.enter_async_context(ClientSession(read, write))
            await self._session.initialize()
            self._ready.set()
            # This keeps an HTTP session from expiring, and ends the task if the server has gone.
            while True:
                await asyncio.sleep(_HEARTBEAT_SECONDS)
                await self._session.list_tools()


def _describe(error: BaseException) -> str:
    """Return the message of an error, which the library's task groups may have wrapped."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return first_line(error).rstrip(".")
