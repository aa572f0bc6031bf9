"""Requests to one server, each sent a bounded number of times."""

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
from burnish.plugins.awaiting import run_apart

_FIRST_PAUSE = 0.25
_WORTH_RETRYING = (408, 429)
# No connection is kept: httpx's search for an idle one takes time in the square of their number.
CONNECTION_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=0)


@dataclass(frozen=True)
class EngineClient:
    name: str
    url: str
    config: Config
    transport: httpx.AsyncBaseTransport | None = None
    """How requests reach a server that this process cannot connect to."""

    def post(self, post: HttpRequest) -> Any:
        async def once() -> Any:
            async with self.connections() as http:
                return await self.send(http, post)

        return run_apart(once())

    def is_up(self) -> bool:
        async def check() -> bool:
            async with self.connections() as http:
                return (await http.get("/health", timeout=30)).is_success

        try:
            return run_apart(check())
        except httpx.TransportError:
            return False

    def connections(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self.url,
            headers=self._headers(),
            timeout=httpx.Timeout(self.config.placement.timeout, connect=10),
            limits=CONNECTION_LIMITS,
            transport=self.transport,
            trust_env=False,  # a proxy is for the world outside, not for a run's own servers
            verify=_trusted(),
        )

    async def send(self, http: httpx.AsyncClient, post: HttpRequest) -> Any:
        """The reply's JSON, if it has any."""
        route, tries = post.path.partition("?")[0], self.config.engine.retries + 1
        for attempt in range(tries):
            await asyncio.sleep(_FIRST_PAUSE * 2 ** min(attempt - 1, 5) if attempt else 0)
            try:
                response = await http.post(post.path, json=post.body)
            except httpx.ReadTimeout:
                raise SamplerLost(
                    f"{self.name} gave no answer to {route} in {self.config.placement.timeout:g} s "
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
            elif response.status_code < 500 and response.status_code not in _WORTH_RETRYING:
                raise UserError(f"{self.name} refused {route}: {problem}{_hint(response)}")
        raise SamplerLost(f"{self.name} failed {route} {tries} times. The last: {problem}")

    def _headers(self) -> dict[str, str]:
        variable = self.config.engine.api_key_env
        if variable and not os.environ.get(variable):
            raise UserError(f"`engine.api_key_env`: the variable {variable} is not set.")
        return {"Authorization": f"Bearer {os.environ[variable]}"} if variable else {}


@cache
def _trusted() -> ssl.SSLContext:
    """Made once, since that is slow."""
    return httpx.create_ssl_context()


def _hint(response: httpx.Response) -> str:
    if response.status_code in (401, 403):
        return " Give its key through `engine.api_key_env`."
    if response.status_code == 404:
        return " Is `rollout.engine` its kind, and was it started as docs/engines.md says?"
    return ""
