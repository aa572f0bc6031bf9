"""A vLLM or SGLang server as a replica of the sampler pool."""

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
from burnish.inference.sampling import make_rng
from burnish.plugins.awaiting import run_coroutine
from burnish.types import Request, Sampling, TokenIds

_POLL_SECONDS = 0.02
_ABORT_WAIT_SECONDS = 1.0
"""How long to wait for aborted responses. Requests that the pause blocked never return."""


class EngineOwner(Protocol):
    """Manages the process of a server that Burnish starts itself."""

    def start(self) -> tuple[str, httpx.AsyncBaseTransport]:
        """Start the server, replacing any earlier one. Returns its URL and a transport to it."""

    def why_ended(self) -> str | None:
        """Return why the process exited, or None while it is running."""


class EngineServer:
    """A `SamplerReplica` that samples from one engine server, and loads weights into it."""

    def __init__(
        self,
        name: str,
        protocol: EngineProtocol,
        config: Config,
        end_tokens: TokenIds,
        owner_or_url: EngineOwner | str,
        sleeps: bool,
    ) -> None:
        """Burnish starts the server if given an owner, and attaches to it if given a URL.

        If it `sleeps`, the server releases its memory while the learner trains.
        """
        self.name, self.protocol = name, protocol
        self._config, self._end_tokens, self._sleeps = config, end_tokens, sleeps
        self._owner_or_url = owner_or_url
        self._adapter: str | None = None
        self._asleep = self._closed = False
        self.starts = 0
        self.client: EngineClient

    def open(self, seconds: float) -> None:
        """Start the server if Burnish owns it, and wait up to `seconds` until it is healthy."""
        owner = None if isinstance(self._owner_or_url, str) else self._owner_or_url
        url, transport = owner.start() if owner else (str(self._owner_or_url), None)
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
        """Stop waiting for start-up, and unload the run's LoRA adapter from an attached server."""
        self._closed = True
        if isinstance(self._owner_or_url, str) and self._adapter:
            with suppress(BurnishError):
                self.client.post(self.protocol.unload_adapter(self._adapter))

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        turns: bool,
        emit: Callable[[ResponseChunk], None],
        stop: Future[None],
    ) -> None:
        run_coroutine(self._generate(requests, sampling, emit, stop))

    def end_session(self) -> None:
        """Do nothing: the engine's own prefix cache serves later turns until the weights change."""

    def sleep(self) -> None:
        if self._sleeps and not self._asleep:
            self.client.post(self.protocol.sleep)
            self._asleep = True

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Wake and pause the server for a weight update. Then reset its prefix cache and resume."""
        if self._asleep:
            self.client.post(self.protocol.wake)
            self._asleep = False
        self.client.post(self.protocol.pause)
        try:
            yield
            self.client.post(self.protocol.reset_cache)
        except BaseException:
            with suppress(BurnishError):
                self.client.post(self.protocol.resume)
            raise
        self.client.post(self.protocol.resume)

    def load(self, folder: Path) -> None:
        """Load the weights or the LoRA adapter in `folder`.

        The folder's name must be new, because an engine identifies adapters by name.
        """
        with self.loading():
            if not self._config.model.lora.rank:
                self.client.post(self.protocol.load_weights(folder))
                return
            self.client.post(self.protocol.load_adapter(folder.name, folder))
            old, self._adapter = self._adapter, folder.name
            if old:
                with suppress(UserError):  # A restarted server does not have the old adapter.
                    self.client.post(self.protocol.unload_adapter(old))

    async def _generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        emit: Callable[[ResponseChunk], None],
        stop: Future[None],
    ) -> None:
        """Send one HTTP request per response. On `stop`, abort them and emit what they have."""
        concurrency = asyncio.Semaphore(self._config.engine.concurrency)

        async def sample_one(http: httpx.AsyncClient, index: int, sample: int) -> None:
            request = requests[index]
            seed = int(make_rng((*request.stream, sample)).integers(2**31))
            limit = request.longest(sampling)
            generation = GenerationRequest(
                request.prompt_ids, limit, seed, sampling, self._end_tokens, self._adapter
            )
            async with concurrency:
                if not stop.done():
                    reply = await self.client.send(http, self.protocol.generate(generation))
                    emit(self._parse_chunk(index, sample, reply, stop.done()))

        async with self.client.open_http() as http:
            waiting = {
                asyncio.create_task(sample_one(http, index, sample))
                for index, request in enumerate(requests)
                for sample in request.numbers(sampling)
            }
            try:
                while waiting and not stop.done():
                    done, waiting = await asyncio.wait(waiting, timeout=_POLL_SECONDS)
                    for error in [task.exception() for task in done]:
                        if error:
                            raise error
                if waiting:
                    await self.client.send(http, self.protocol.pause)
                    await asyncio.wait(waiting, timeout=_ABORT_WAIT_SECONDS)
            finally:
                for task in waiting:
                    task.cancel()
                await asyncio.gather(*waiting, return_exceptions=True)
            if waiting:
                await self.client.send(http, self.protocol.resume)

    def _parse_chunk(self, index: int, sample: int, reply: object, stopped: bool) -> ResponseChunk:
        """Parse and validate a reply. It may have no tokens only if generation was `stopped`."""
        try:
            tokens, logprobs = self.protocol.parse_response(reply)
            valid = len(tokens) == len(logprobs) and (tokens or stopped)
            chunk = ResponseChunk(index, sample, list(map(int, tokens)), list(map(float, logprobs)))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            valid = False
        if not valid:
            raise SamplerLost(f"{self.name} sent an invalid generation reply: {reply!r:.300}")
        if not all(map(math.isfinite, chunk.logprobs)):
            raise Diverged(f"The log-probs from {self.name} are no longer finite.")
        return chunk
