"""The interface of a sampler replica, and the registry that restarts failed replicas."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from burnish.errors import BurnishError, SamplerLost
from burnish.inference.partial_rollout import ResponseChunk
from burnish.types import Request, Sampling

log = logging.getLogger(__name__)


class SamplerReplica(Protocol):
    """A sampler in another process. Its methods raise `SamplerLost` if it has failed."""

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        turns: bool,
        emit: Callable[[ResponseChunk], None],
        stop: Future[None],
    ) -> None:
        """Sample the requests, and call `emit` with each response as it ends.

        Once `stop` is done, emit the unfinished responses and return. With `turns`, later calls
        may continue these sequences.
        """

    def end_session(self) -> None:
        """Drop the KV cache entries that were kept for the next turn."""

    def sleep(self) -> None:
        """Release device memory for the learner, until this replica next receives weights."""

    def replace(self) -> None:
        """Restart the replica, and wait until it is up. It must then be sent weights."""


class ReplicaRegistry:
    """Tracks which replicas are alive, and restarts failed ones in background threads."""

    def __init__(self, replicas: Sequence[SamplerReplica], max_restarts: int) -> None:
        self.restarts: Counter[SamplerReplica] = Counter()
        self._replicas = replicas
        self._max_restarts = max_restarts
        self._down: dict[SamplerReplica, Exception | None] = {}
        """Failed replicas. The value is None during a restart, or else why it was abandoned."""
        self._closed = False

    @property
    def alive(self) -> list[SamplerReplica]:
        """The running replicas: empty if all are restarting. Raises if all were abandoned."""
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

    def _abandon(self, replica: SamplerReplica, reason: Exception) -> None:
        self._down[replica] = reason
        if not self._closed and any(not self._down.get(other) for other in self._replicas):
            log.warning("%s\nThe run continues without that sampler.", reason)
