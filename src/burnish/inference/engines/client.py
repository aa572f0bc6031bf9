"""The HTTP client for one vLLM or SGLang server, with retries."""

import asyncio
import os
import ssl
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx

from burnish.config.schema import Config
from burnish.errors import SamplerLost, UserError, first_line
from burnish.inference.engines.protocol import HttpRequest
from burnish.plugins.awaiting import run_coroutine

_FIRST_BACKOFF_SECONDS = 0.25
_RETRYABLE_CLIENT_ERRORS = (408, 429)
# Keep-alive is off, because httpx's search for an idle connection is quadratic in their number.
CONNECTION_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=0)


@dataclass(frozen=True)
class EngineClient:
    """Sends requests to one engine server, and turns its failures into Burnish's errors."""

    name: str
    url: str
    config: Config
    transport: httpx.AsyncBaseTransport | None = None
    """Relays the requests, if this process cannot connect to the server directly."""

    def post(self, request: HttpRequest) -> Any:
        """Send one request as `send` does, but block until it is done."""

        async def send_one() -> Any:
            async with self.open_http() as http:
                return await self.send(http, request)

        return run_coroutine(send_one())

    def is_up(self) -> bool:
        """Return whether the server passes its health check."""

        async def check() -> bool:
            async with self.open_http() as http:
                return (await http.get("/health", timeout=30)).is_success

        try:
            return run_coroutine(check())
        except httpx.TransportError:
            return False

    def open_http(self) -> httpx.AsyncClient:
        """Create an httpx client for this server, to be used in `async with`."""
        return httpx.AsyncClient(
            base_url=self.url,
            headers=self._headers(),
            timeout=httpx.Timeout(self.config.placement.timeout, connect=10),
            limits=CONNECTION_LIMITS,
            transport=self.transport,
            trust_env=False,  # Proxy settings must not apply to a run's own servers.
            verify=_ssl_context(),
        )

    async def send(self, http: httpx.AsyncClient, request: HttpRequest) -> Any:
        """POST a request, and return the reply's JSON object, or None if it has none.

        It retries `engine.retries` times, with exponential backoff, after a connection error, a
        status of 408, 429 or 5xx, or a reply with `"success": false`. It raises `SamplerLost` when
        the retries run out or a read times out, and `UserError` on any other error status.
        """
        route, attempts = request.path.partition("?")[0], self.config.engine.retries + 1
        for attempt in range(attempts):
            await asyncio.sleep(_FIRST_BACKOFF_SECONDS * 2 ** min(attempt - 1, 5) if attempt else 0)
            try:
                response = await http.post(request.path, json=request.body)
            except httpx.ReadTimeout:
                raise SamplerLost(
                    f"{self.name} timed out on {route} after {self.config.placement.timeout:g} s "
                    "(`placement.timeout`)."
                ) from None
            except httpx.TransportError as error:
                problem = first_line(error)
                continue
            problem = f"{response.status_code} {' '.join(response.text.split())[:400]}"
            if response.is_success:
                reply = response.json() if response.text.startswith("{") else None
                if not reply or reply.get("success", True):
                    return reply
            elif (
                response.status_code < 500 and response.status_code not in _RETRYABLE_CLIENT_ERRORS
            ):
                raise UserError(f"{self.name} refused {route}: {problem}{_hint(response)}")
        raise SamplerLost(f"{self.name} failed {route} {attempts} times. Last error: {problem}")

    def _headers(self) -> dict[str, str]:
        variable = self.config.engine.api_key_env
        if variable and not os.environ.get(variable):
            raise UserError(
                f"`engine.api_key_env`: the environment variable {variable} is not set."
            )
        return {"Authorization": f"Bearer {os.environ[variable]}"} if variable else {}


@cache
def _ssl_context() -> ssl.SSLContext:
    """Create the SSL context once per process, because creating it is slow."""
    return httpx.create_ssl_context()


def _hint(response: httpx.Response) -> str:
    if response.status_code in (401, 403):
        return " Set `engine.api_key_env` to the environment variable that holds its API key."
    if response.status_code == 404:
        return " Is `rollout.engine` its kind, and was it started as docs/engines.md says?"
    return ""
