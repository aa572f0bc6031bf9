"""Relays HTTP requests through a worker, to an engine that listens on its node's loopback."""

import asyncio
from itertools import count

import httpx

from burnish.inference.engines.process import EngineProcess, ForwardedRequest
from burnish.workers.handle import WorkerError, WorkerHandle, WorkerRaised
from burnish.workers.rpc import WorkerObject

ENGINE: WorkerObject[EngineProcess] = WorkerObject("engine")
"""The engine process that a worker has started."""


class WorkerTransport(httpx.AsyncBaseTransport):
    """Sends each request to the worker that started the engine, which forwards it."""

    def __init__(self, worker: WorkerHandle) -> None:
        self._worker = worker
        self._numbers = count()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        number = next(self._numbers)
        forwarded = ForwardedRequest(
            request.method,
            request.url.raw_path.decode(),
            dict(request.headers),
            request.content,
            request.extensions["timeout"],
        )
        call = self._worker.call_async(ENGINE.rpc(EngineProcess.request, number, forwarded))
        try:
            status, content = await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            self._worker.call_async(ENGINE.rpc(EngineProcess.cancel, number))
            raise
        except WorkerRaised as error:
            timed_out = error.failure.kind == httpx.ReadTimeout.__name__
            kind = httpx.ReadTimeout if timed_out else httpx.NetworkError
            raise kind(error.failure.message or error.failure.kind) from None
        except WorkerError as error:
            raise httpx.NetworkError(str(error)) from None
        return httpx.Response(status, content=content)
