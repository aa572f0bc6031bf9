"""Samples responses to a list of requests, with no episodes or grading around them."""

import asyncio
from collections.abc import Sequence

from burnish.plugins.awaiting import own_event_loop
from burnish.protocols import Sampler
from burnish.types import Request, Trajectory


def sample_all(sampler: Sampler, requests: Sequence[Request]) -> list[Trajectory]:
    """Sample the requests together in one session, and return their responses in order."""

    async def generate() -> list[Trajectory]:
        return await asyncio.gather(*map(sampler.generate, requests))

    with sampler.session():
        future = asyncio.run_coroutine_threadsafe(generate(), own_event_loop())
        try:
            sampler.wait([future])
            return future.result()
        finally:
            future.cancel()
