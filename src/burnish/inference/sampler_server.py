"""Serves the built-in engine from worker processes, and calls it from the driver."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, TypeVar

import torch

from burnish.errors import BurnishError, SamplerLost
from burnish.inference.engine import Engine
from burnish.inference.partial_rollout import ResponseChunk
from burnish.inference.request_queue import EngineCommand, RequestQueue, apply_commands
from burnish.inference.stats import EngineStats
from burnish.plugins.awaiting import wait_for_any
from burnish.types import Request
from burnish.workers.handle import WorkerError, WorkerHandle
from burnish.workers.rpc import RpcCall, WorkerObject

R = TypeVar("R")

SAMPLER_SERVER: "WorkerObject[SamplerServer]" = WorkerObject("sampler_server")

_SECONDS_PER_CALL = 0.02
"""How long one `SamplerServer.step` call runs the engine. New requests wait for the next call."""

_StepResult = tuple[dict[int, ResponseChunk], EngineStats]


class SamplerServer:
    """Serves the built-in engine in a worker. Tensor-parallel ranks all get the same calls."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def step(self, commands: Sequence[EngineCommand]) -> _StepResult:
        """Apply `commands`, and run the engine for about `_SECONDS_PER_CALL`.

        Returns the finished and aborted responses by request id, and the engine's counters.
        """
        engine, deadline = self._engine, time.monotonic() + _SECONDS_PER_CALL
        ended = apply_commands(engine, commands)
        try:
            while engine.has_unfinished:
                ended |= engine.step()
                if engine.peers.sum(torch.tensor(int(time.monotonic() > deadline))):
                    break
        except BaseException:
            engine.reset()
            raise
        return ended, engine.stats.take()

    def end_session(self) -> None:
        """Drop everything that is cached. This must be called before the weights change."""
        self._engine.reset()


class RemoteSampler:
    """The driver's client for one replica of the built-in engine that runs in workers."""

    def __init__(self, workers: Sequence[WorkerHandle]) -> None:
        self.workers = workers
        """One worker for each tensor-parallel rank. They all sample the same tokens."""
        self.stats = EngineStats()
        self._requests = RequestQueue(self._send)
        self._commands: list[EngineCommand] = []
        self._stepping: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> ResponseChunk:
        return await self._requests.generate(request)

    async def abort_all(self) -> None:
        self._requests.abort_all()
        await asyncio.sleep(0)  # This lets the queue send its commands.
        if self._stepping:
            await self._stepping

    def end_session(self) -> None:
        self.wait(self.call_all(SAMPLER_SERVER.rpc(SamplerServer.end_session)))

    def call_all(self, call: RpcCall[R]) -> list[Future[R]]:
        """Send a call to each of the replica's workers, without waiting."""
        return [worker.call(call) for worker in self.workers]

    def wait(self, futures: Sequence[Future[R]]) -> list[R]:
        """Return the workers' results, or raise at the first failure."""
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        for worker, future in zip(self.workers, futures, strict=False):
            if future in done and isinstance(error := future.exception(), WorkerError):
                raise self._error_for(worker, futures, error) from None
        return [future.result() for future in futures]

    def _send(self, commands: list[EngineCommand]) -> None:
        self._commands += commands
        if not self._stepping:
            self._stepping = asyncio.create_task(self._step_until_idle())

    async def _step_until_idle(self) -> None:
        """Keep calling the workers' `step`, and deliver its responses, until no request is left."""
        # With a second call in its queue, a worker never waits for the driver. But Ray may reorder
        # calls that are in flight, which would put tensor-parallel ranks out of step.
        max_in_flight = 2 if len(self.workers) == 1 else 1
        calls: deque[list[Future[_StepResult]]] = deque()
        try:
            while calls or self._has_work:
                while self._has_work and len(calls) < max_in_flight:
                    commands, self._commands = self._commands, []
                    calls.append(self.call_all(SAMPLER_SERVER.rpc(SamplerServer.step, commands)))
                ended, stats = await self._first_result(calls.popleft())
                self.stats.add(stats)
                self._requests.deliver(ended)
        except Exception as error:
            self._commands = []
            self._requests.fail(error)
        self._stepping = None

    @property
    def _has_work(self) -> bool:
        return bool(self._commands) or self._requests.has_unfinished

    async def _first_result(self, futures: Sequence[Future[R]]) -> R:
        """Await all workers, and return the first worker's result. Raises as soon as one fails."""
        while unfinished := [future for future in futures if not future.done()]:
            if any(future.exception() for future in futures if future not in unfinished):
                break
            await wait_for_any(unfinished)
        return self.wait(futures)[0]

    def _error_for(
        self, worker: WorkerHandle, futures: Sequence[Future[Any]], error: WorkerError
    ) -> BurnishError:
        """Convert a worker's error to `SamplerLost`, so that the replica is restarted.

        A `BurnishError` is returned as it is, because a restart would not fix it.
        """
        return error.burnish_error or SamplerLost(f"{error}\n{worker.heartbeat.stack}".strip())
