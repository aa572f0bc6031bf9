"""Sampler replicas in other processes: their interface, and the replacement of failed ones."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from burnish.errors import BurnishError, SamplerLost
from burnish.inference.partial_rollout import ResponseChunk
from burnish.inference.stats import EngineStats
from burnish.protocols import Replica
from burnish.types import Request

log = logging.getLogger(__name__)

T = TypeVar("T")


class SamplerReplica(Protocol):
    """An engine in another process. Its methods raise `SamplerLost` if it has failed."""

    stats: EngineStats
    """The built-in engine's counters. They stay at zero for vLLM and SGLang."""

    async def generate(self, request: Request) -> ResponseChunk:
        """Sample one response, until it ends or is aborted."""

    async def abort_all(self) -> None:
        """Make the running `generate` calls return their tokens so far, and wait until idle."""

    def end_session(self) -> None:
        """Drop the KV cache, now that no request is running."""

    def sleep(self) -> None:
        """Release device memory for the learner, until this replica next receives weights."""

    def replace(self) -> None:
        """Restart the replica, and wait until it is up. It must then be sent weights."""


class ReplicaRegistry:
    """Tracks which replicas are alive, and restarts failed ones in background threads."""

    def __init__(
        self, replicas: Sequence[SamplerReplica], max_restarts: int, on_replaced: Callable[[], None]
    ) -> None:
        self.restarts: Counter[SamplerReplica] = Counter()
        self._replicas = replicas
        self._max_restarts, self._on_replaced = max_restarts, on_replaced
        self._down: dict[SamplerReplica, Exception | None] = {}
        """Maps each failed replica to None while it restarts, or to its last error if it has been
        abandoned."""
        self._closed = False

    @property
    def alive(self) -> list[SamplerReplica]:
        """The running replicas. The list is empty while all of them are restarting.

        Raises `BurnishError` if every replica has failed and will not be restarted again.
        """
        down = dict(self._down)
        if len(down) == len(self._replicas) and all(down.values()):
            reason = next(iter(down.values()))
            raise BurnishError(f"No sampler is left. {reason}") from reason
        return [replica for replica in self._replicas if replica not in down]

    def mark_lost(self, replica: SamplerReplica, error: SamplerLost) -> None:
        """Restart a failed replica, or abandon it if it has reached `max_restarts`."""
        if replica in self._down or self._closed:
            return
        if self.restarts[replica] == self._max_restarts:
            why = f"It has been replaced {self._max_restarts} times (`placement.max_restarts`)."
            self._abandon(replica, SamplerLost(f"{error}\n{why}"))
            return
        log.warning("%s\nIt is being replaced, and its unfinished requests will be retried.", error)
        self._down[replica] = None
        self.restarts[replica] += 1
        threading.Thread(target=self._replace, args=(replica,), daemon=True).start()

    def close(self) -> None:
        self._closed = True

    def _replace(self, replica: SamplerReplica) -> None:
        try:
            replica.replace()
        except Exception as error:
            self._abandon(replica, error)
        else:
            del self._down[replica]
            self._on_replaced()

    def _abandon(self, replica: SamplerReplica, reason: Exception) -> None:
        self._down[replica] = reason
        if not self._closed and any(not self._down.get(other) for other in self._replicas):
            log.warning("%s\nThe run continues without that sampler.", reason)


def call_each(
    replicas: Sequence[Replica], call: Callable[[Replica], T]
) -> tuple[dict[Replica, T], dict[Replica, SamplerLost]]:
    """Run `call` on all replicas concurrently. Returns the results, and failed replicas' errors."""
    results, lost = {}, {}
    with ThreadPoolExecutor(len(replicas) or 1, "burnish-sampler-pool") as threads:
        for replica, future in [(x, threads.submit(call, x)) for x in replicas]:
            try:
                results[replica] = future.result()
            except SamplerLost as error:
                lost[replica] = error
    return results, lost
