"""Connects the coroutines that call `generate` to an engine in another thread or process."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import NamedTuple

from burnish.inference.engine import Engine
from burnish.inference.partial_rollout import ResponseChunk
from burnish.types import Request


class EngineCommand(NamedTuple):
    """Tells an engine to add a request or, if `request` is None, to abort one."""

    request_id: int
    request: Request | None = None


def apply_commands(engine: Engine, commands: Iterable[EngineCommand]) -> dict[int, ResponseChunk]:
    """Add and abort requests. Returns the aborted ones' tokens so far, by request id."""
    aborted = {}
    for request_id, request in commands:
        if request:
            engine.add_request(request_id, request)
        elif (chunk := engine.abort(request_id)) is not None:
            aborted[request_id] = chunk
    return aborted


class RequestQueue:
    """Turns `generate` calls into engine commands, and the engine's outputs into their results.

    Use it only on the event loop. The commands of one iteration of that loop are passed to `send`
    together. So a training step's prompts reach the engine at once, and are batched in the same way
    each time that the step is run.
    """

    def __init__(self, send: Callable[[list[EngineCommand]], None]) -> None:
        self._send = send
        self._ids = count()
        self._results: dict[int, asyncio.Future[ResponseChunk]] = {}
        self._unsent: list[EngineCommand] = []

    @property
    def has_unfinished(self) -> bool:
        return bool(self._results)

    async def generate(self, request: Request) -> ResponseChunk:
        """Wait for the engine's response. Canceling this aborts the request."""
        request_id, result = next(self._ids), asyncio.get_running_loop().create_future()
        self._results[request_id] = result
        self._queue(EngineCommand(request_id, request))
        try:
            return await result
        except asyncio.CancelledError:
            self._queue(EngineCommand(request_id))
            raise

    def abort_all(self) -> None:
        """Make each unfinished `generate` call return the tokens that it has so far."""
        for request_id in self._results:
            self._queue(EngineCommand(request_id))

    def deliver(self, chunks: Mapping[int, ResponseChunk]) -> None:
        for request_id, chunk in chunks.items():
            if (result := self._results.pop(request_id, None)) and not result.done():
                result.set_result(chunk)

    def fail(self, error: Exception) -> None:
        """Make each unfinished `generate` call raise `error`."""
        results, self._results, self._unsent = self._results, {}, []
        for result in results.values():
            if not result.done():
                result.set_exception(error)

    def _queue(self, command: EngineCommand) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(command)

    def _flush(self) -> None:
        commands, self._unsent = self._unsent, []
        if commands:
            self._send(commands)
