"""One replica of an engine, as a server of a fleet."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import httpx

from burnish.config.schema import Config
from burnish.errors import BurnishError, Diverged, SamplerLost, UserError
from burnish.inference.engines.client import EngineClient
from burnish.inference.engines.protocol import EngineProtocol, GenerationRequest
from burnish.inference.partial_rollout import ResponseChunk
from burnish.inference.sampling import open_stream
from burnish.plugins.awaiting import run_apart
from burnish.types import Request, Sampling, TokenIds

_POLL_SECONDS = 0.02
_RETURN_SECONDS = 1.0
"""For responses to come back after a pause. Requests that the pause held up never do."""


class EngineOwner(Protocol):
    """Of a server that Burnish starts."""

    def start(self) -> tuple[str, httpx.AsyncBaseTransport]:
        """Start it in place of any earlier one. Returns its URL, and the transport to it."""

    def why_ended(self) -> str | None:
        """None while it runs."""


class EngineServer:
    def __init__(
        self,
        name: str,
        dialect: EngineProtocol,
        config: Config,
        end_tokens: TokenIds,
        home: EngineOwner | str,
        sleeps: bool,
    ) -> None:
        """`home` is the URL of one that is only attached to."""
        self.name, self.dialect = name, dialect
        self._config, self._end_tokens, self._home, self._sleeps = config, end_tokens, home, sleeps
        self._adapter: str | None = None
        self._asleep = self._closed = False
        self.starts = 0
        self.client: EngineClient

    def open(self, seconds: float) -> None:
        """Start it if it is ours, and wait until it answers."""
        owner = None if isinstance(self._home, str) else self._home
        url, transport = owner.start() if owner else (str(self._home), None)
        self.client = EngineClient(self.name, url, self._config, transport)
        deadline = time.monotonic() + seconds
        while not self.client.is_up():
            if owner and (why := owner.why_ended()):
                raise SamplerLost(f"{self.name} did not start: {why}")
            if self._closed or time.monotonic() > deadline:
                raise SamplerLost(f"{self.name} did not answer within {seconds:g} s.")
            time.sleep(0.25)
        self.starts, self._asleep = self.starts + 1, False
        self.sleep()

    def replace(self) -> None:
        self.open(self._config.placement.timeout)

    def close(self) -> None:
        """An attached server is left without our adapter."""
        self._closed = True
        if isinstance(self._home, str) and self._adapter:
            with suppress(BurnishError):
                self.client.post(self.dialect.unload_adapter(self._adapter))

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        turns: bool,
        emit: Callable[[ResponseChunk], None],
        stop: Future[None],
    ) -> None:
        run_apart(self._generate(requests, sampling, emit, stop))

    def end_session(self) -> None:
        """Its prefix cache serves later turns, and lasts until the weights change."""

    def sleep(self) -> None:
        if self._sleeps and not self._asleep:
            self.client.post(self.dialect.sleep)
            self._asleep = True

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Within this it is awake and paused. After it, nothing is cached."""
        if self._asleep:
            self.client.post(self.dialect.wake)
            self._asleep = False
        self.client.post(self.dialect.pause)
        try:
            yield
            self.client.post(self.dialect.reset_cache)
        except BaseException:
            with suppress(BurnishError):
                self.client.post(self.dialect.resume)
            raise
        self.client.post(self.dialect.resume)

    def load(self, folder: Path) -> None:
        """The folder's name must be new: an engine tells adapters apart by name."""
        with self.loading():
            if not self._config.model.lora.rank:
                self.client.post(self.dialect.load_weights(folder))
                return
            self.client.post(self.dialect.load_adapter(folder.name, folder))
            old, self._adapter = self._adapter, folder.name
            if old:
                with suppress(UserError):  # a server that has been restarted does not have it
                    self.client.post(self.dialect.unload_adapter(old))

    async def _generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        emit: Callable[[ResponseChunk], None],
        stop: Future[None],
    ) -> None:
        turns = asyncio.Semaphore(self._config.engine.concurrency)

        async def one(http: httpx.AsyncClient, place: int, sample: int) -> None:
            request = requests[place]
            seed = int(open_stream((*request.stream, sample)).integers(2**31))
            limit = request.longest(sampling)
            asking = GenerationRequest(
                request.prompt_ids, limit, seed, sampling, self._end_tokens, self._adapter
            )
            async with turns:
                if not stop.done():
                    reply = await self.client.send(http, self.dialect.ask(asking))
                    emit(self._piece(place, sample, reply, stop.done()))

        async with self.client.connections() as http:
            waiting = {
                asyncio.create_task(one(http, place, sample))
                for place, request in enumerate(requests)
                for sample in request.numbers(sampling)
            }
            try:
                while waiting and not stop.done():
                    done, waiting = await asyncio.wait(waiting, timeout=_POLL_SECONDS)
                    for error in [task.exception() for task in done]:
                        if error:
                            raise error
                if waiting:
                    await self.client.send(http, self.dialect.pause)
                    await asyncio.wait(waiting, timeout=_RETURN_SECONDS)
            finally:
                for task in waiting:
                    task.cancel()
                await asyncio.gather(*waiting, return_exceptions=True)
            if waiting:
                await self.client.send(http, self.dialect.resume)

    def _piece(self, place: int, sample: int, reply: object, stopped: bool) -> ResponseChunk:
        try:
            tokens, logprobs = self.dialect.read(reply)
            sound = len(tokens) == len(logprobs) and (tokens or stopped)
            piece = ResponseChunk(place, sample, list(map(int, tokens)), list(map(float, logprobs)))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            sound = False
        if not sound:
            raise SamplerLost(f"{self.name} gave no tokens with log-probs, but {reply!r:.300}")
        if not all(map(math.isfinite, piece.logprobs)):
            raise Diverged(f"The log-probs from {self.name} are no longer finite.")
        return piece
