"""The HTTP client of a vLLM or SGLang server, which is one replica of the sampler pool."""

import asyncio
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import httpx

from burnish.chat.chat_format import ChatFormat
from burnish.chat.image_files import to_data_url
from burnish.config.schema import Config
from burnish.errors import BurnishError, Diverged, SamplerLost, UserError, first_line
from burnish.images import has_images, images_in, plain_ids
from burnish.inference.engines.process import CONNECTION_LIMITS, ManagedEngine
from burnish.inference.engines.protocol import EngineProtocol, GenerationRequest, HttpRequest
from burnish.inference.partial_rollout import ResponseChunk
from burnish.inference.sampling import make_rng
from burnish.inference.stats import EngineStats
from burnish.plugins.awaiting import run_coroutine
from burnish.types import Request

_RESUMED = 2**31
"""A marker that is added to the seed when a request continues an interrupted response.

It keeps that request's seed different from the seed of every other request.
"""
_ABORT_WAIT_SECONDS = 1.0
"""How long to wait for aborted requests to return their tokens before canceling them.

The wait needs a limit, because a paused server never answers a request that arrived too late.
"""
_FIRST_BACKOFF_SECONDS = 0.25
_RETRYABLE_CLIENT_ERRORS = (408, 429)
_KEY_HINT = " Set `engine.api_key_env` to the environment variable that holds its API key."
_ROUTE_HINT = " Is `rollout.engine` its kind, and was it started as docs/guides/engines.md says?"
_HINTS = {401: _KEY_HINT, 403: _KEY_HINT, 404: _ROUTE_HINT}
_ssl_context = cache(httpx.create_ssl_context)  # Creating one is slow.
_to_recent_data_url = lru_cache(16)(to_data_url)  # A group's requests have the same images.


class EngineClient:
    """A `SamplerReplica` that samples from one engine server, and loads weights into it."""

    def __init__(
        self,
        name: str,
        protocol: EngineProtocol,
        config: Config,
        chat: ChatFormat,
        engine: ManagedEngine | str,
    ) -> None:
        """`engine` is a server for Burnish to start, or the URL of a running one."""
        self.name, self.protocol = name, protocol
        self.managed = None if isinstance(engine, str) else engine
        self.starts, self.stats = 0, EngineStats()
        self._config, self._chat = config, chat
        # A managed engine has a placeholder host, because its worker forwards each request.
        self._url = engine if isinstance(engine, str) else "http://engine"
        self._transport: httpx.AsyncBaseTransport | None = None
        self._adapter: str | None = None
        self._asleep = self._closed = self._aborting = False
        self._concurrency = asyncio.Semaphore(config.engine.concurrency)
        self._running: set[asyncio.Task[ResponseChunk]] = set()

    def open(self, seconds: float) -> None:
        """Start the server if Burnish manages it, and wait up to `seconds` until it is healthy."""
        if self.managed:
            self._transport = self.managed.start()
        deadline = time.monotonic() + seconds
        while not run_coroutine(self._is_healthy()):
            if self.managed and (reason := self.managed.exit_reason()):
                raise SamplerLost(f"{self.name} did not start: {reason}")
            if self._closed or time.monotonic() > deadline:
                raise SamplerLost(f"{self.name} did not answer within {seconds:g} s.")
            time.sleep(0.25)
        self.starts, self._asleep = self.starts + 1, False
        self.sleep()

    def replace(self) -> None:
        self.open(self._config.placement.timeout)

    def close(self) -> None:
        """Stop any wait in `open`, and unload the run's LoRA adapter from an external server."""
        self._closed = True
        if not self.managed and self._adapter:
            with suppress(BurnishError):
                self.post(self.protocol.unload_adapter(self._adapter))

    async def generate(self, request: Request) -> ResponseChunk:
        task = asyncio.create_task(self._sample(request))
        self._running.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self._running.remove(task)
            task.cancel()
        if task.cancelled():
            return ResponseChunk()
        # Cancel the other requests, which might otherwise hang until they time out.
        if isinstance(task.exception(), SamplerLost):
            self._cancel_running()
        return task.result()

    async def abort_all(self) -> None:
        if not (running := set(self._running)):
            return
        self._aborting = True
        try:
            await self._post(self.protocol.pause)
            await asyncio.wait(running, timeout=_ABORT_WAIT_SECONDS)
        finally:
            self._cancel_running()
            await asyncio.wait(running)
            self._aborting = False
        await self._post(self.protocol.resume)

    def end_session(self) -> None:
        """Do nothing: the engine's own prefix cache serves later turns until the weights change."""

    def sleep(self) -> None:
        if not (self._config.separate_samplers or self._asleep):
            self.post(self.protocol.sleep)
            self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            self.post(self.protocol.wake)
            self._asleep = False

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Wake and pause the server for a weight update. Then reset its prefix cache and resume."""
        self.wake()
        self.post(self.protocol.pause)
        try:
            yield
            self.post(self.protocol.reset_cache)
        except BaseException:
            if not self.managed:  # A managed server is stopped next, and may no longer answer.
                with suppress(BurnishError):
                    self.post(self.protocol.resume)
            raise
        self.post(self.protocol.resume)

    def load(self, folder: Path) -> None:
        """Load the weights or the LoRA adapter in `folder`.

        The folder's name must be new, because an engine identifies adapters by name.
        """
        with self.loading():
            if not self._config.model.lora.rank:
                self.post(self.protocol.load_weights(folder))
                return
            self.post(self.protocol.load_adapter(folder.name, folder))
            old, self._adapter = self._adapter, folder.name
            if old:
                with suppress(UserError):  # A restarted server does not have the old adapter.
                    self.post(self.protocol.unload_adapter(old))

    def post(self, request: HttpRequest) -> Any:
        """POST a request to the server, with retries, and return its JSON reply, if it has one."""
        return run_coroutine(self._post(request))

    async def _post(self, request: HttpRequest) -> Any:
        async with self._open_http() as http:
            return await self._send(http, request)

    async def _sample(self, request: Request) -> ResponseChunk:
        """Request one response over HTTP. During `abort_all`, the result may have no tokens."""
        resumed = (_RESUMED, request.resumed_after) if request.resumed_after else ()
        seed = int(make_rng((*request.seed, *resumed)).integers(2**31))
        prompt, limit, sampling = request.prompt_ids, request.max_tokens, request.sampling
        generation = GenerationRequest(
            prompt, limit, seed, sampling, self._chat.end_tokens, self._adapter
        )
        async with self._concurrency:
            try:
                if not self._aborting and has_images(prompt):
                    return await self._sample_with_images(generation)
                if not self._aborting:
                    return self._parse_chunk(await self._post(self.protocol.generate(generation)))
            except BurnishError:
                if not self._aborting:  # A paused server may reject a request that is in flight.
                    raise
        return ResponseChunk()

    async def _sample_with_images(self, generation: GenerationRequest) -> ResponseChunk:
        """Request a response to a prompt that has images, which are sent as data URLs.

        Raises `UserError` if the engine turns the images into other tokens than Burnish does.
        """
        prompt = generation.prompt_ids
        generation = generation._replace(
            prompt_ids=tuple(self._chat.image_tokenizer.collapse(prompt)),
            images=list(map(_to_recent_data_url, images_in(prompt))),
        )
        chunk = self._parse_chunk(reply := await self._post(self.protocol.generate(generation)))
        if not self.protocol.prompt_matches(reply, plain_ids(prompt)):
            raise UserError(
                f"{self.name} turns a prompt with images into other tokens than the model's "
                "processor does. Give the server the same `model.processor_kwargs`, or use "
                "rollout.engine=builtin."
            )
        return chunk

    def _cancel_running(self) -> None:
        for task in self._running:
            task.cancel()

    def _parse_chunk(self, reply: object) -> ResponseChunk:
        """Parse and validate the reply to a generation request."""
        try:
            tokens, logprobs = self.protocol.parse_response(reply)
            valid = len(tokens) == len(logprobs) and len(tokens) > 0
            chunk = ResponseChunk(list(map(int, tokens)), list(map(float, logprobs)))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            valid = False
        if not valid:
            raise SamplerLost(f"{self.name} sent an invalid generation reply: {reply!r:.300}")
        if not all(map(math.isfinite, chunk.logprobs)):
            raise Diverged(f"The log-probs from {self.name} are no longer finite.")
        return chunk

    async def _is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            async with self._open_http() as http:
                return (await http.get("/health", timeout=30)).is_success
        return False

    def _open_http(self) -> httpx.AsyncClient:
        variable = self._config.engine.api_key_env
        if variable and not os.environ.get(variable):
            raise UserError(
                f"`engine.api_key_env`: the environment variable {variable} is not set."
            )
        return httpx.AsyncClient(
            base_url=self._url,
            headers={"Authorization": f"Bearer {os.environ[variable]}"} if variable else {},
            timeout=httpx.Timeout(self._config.placement.timeout, connect=10),
            limits=CONNECTION_LIMITS,
            transport=self._transport,
            trust_env=False,  # Proxy settings must not apply to a run's own servers.
            verify=_ssl_context(),
        )

    async def _send(self, http: httpx.AsyncClient, request: HttpRequest) -> Any:
        """POST a request, and return the reply's JSON object, or None if it has none.

        It retries `engine.retries` times, with exponential backoff, after a connection error, a
        status of 408, 429 or 5xx, or a reply with `"success": false`. It raises `SamplerLost` when
        the retries run out or a read times out, and `UserError` on any other error status.
        """
        # httpx retries only a failure to connect, and not through a custom transport.
        route, attempts = request.path.partition("?")[0], self._config.engine.retries + 1
        for attempt in range(attempts):
            await asyncio.sleep(_FIRST_BACKOFF_SECONDS * 2 ** min(attempt - 1, 5) if attempt else 0)
            try:
                response = await http.post(request.path, json=request.body)
            except httpx.ReadTimeout:
                limit = f"{self._config.placement.timeout:g} s (`placement.timeout`)"
                raise SamplerLost(f"{self.name} timed out on {route} after {limit}.") from None
            except httpx.TransportError as error:
                problem = first_line(error)
                continue
            status = response.status_code
            problem = f"{status} {' '.join(response.text.split())[:400]}"
            if response.is_success:
                reply = response.json() if response.text.startswith("{") else None
                if not reply or reply.get("success", True):
                    return reply
            elif status < 500 and status not in _RETRYABLE_CLIENT_ERRORS:
                raise UserError(f"{self.name} refused {route}: {problem}{_HINTS.get(status, '')}")
        raise SamplerLost(f"{self.name} failed {route} {attempts} times. Last error: {problem}")
