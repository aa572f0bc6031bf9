"""Requests to one server, each sent a bounded number of times."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx

from burnish.config.schema import Config
from burnish.errors import SamplerLost, UserError, first_line
from burnish.plugins.awaiting import run_apart
from burnish.samplers.engines.dialect import Post

_FIRST_PAUSE = 0.25
_WORTH_RETRYING = (408, 429)


@dataclass(frozen=True)
class Client:
    name: str
    url: str
    config: Config

    def post(self, post: Post) -> Any:
        async def once() -> Any:
            async with self.connections() as http:
                return await self.send(http, post)

        return run_apart(once())

    def is_up(self) -> bool:
        try:
            return httpx.get(f"{self.url}/health", **self._options(timeout=30)).is_success
        except httpx.TransportError:
            return False

    @asynccontextmanager
    async def connections(self) -> AsyncIterator[httpx.AsyncClient]:
        options = self._options(httpx.Timeout(self.config.placement.timeout, connect=10))
        # None is kept: httpx's search for an idle one takes time in the square of their number.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=self.url, limits=limits, **options) as http:
            yield http

    async def send(self, http: httpx.AsyncClient, post: Post) -> Any:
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

    def _options(self, timeout: Any) -> dict[str, Any]:
        variable = self.config.engine.api_key_env
        if variable and not os.environ.get(variable):
            raise UserError(f"`engine.api_key_env`: the variable {variable} is not set.")
        headers = {"Authorization": f"Bearer {os.environ[variable]}"} if variable else {}
        # A proxy is for the world outside, not for a run's own servers.
        return {"headers": headers, "timeout": timeout, "trust_env": False, "verify": _trusted()}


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
