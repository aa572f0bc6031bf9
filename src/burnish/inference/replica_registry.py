"""Which of a run's servers are alive, and replacing those that are not."""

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
    """One replica of the sampler, in another process. If it is gone, it raises `SamplerLost`."""

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        turns: bool,
        emit: Callable[[ResponseChunk], None],
        stop: Future[None],
    ) -> None:
        """Emit each response as it ends. Once `stop` is done, emit what there is, and return."""

    def end_session(self) -> None:
        """Forget what was kept for a next turn."""

    def sleep(self) -> None:
        """Leave the device's memory to the learner, until it is next sent weights."""

    def replace(self) -> None:
        """Return when another stands in its place. That needs weights."""


class ReplicaRegistry:
    def __init__(self, servers: Sequence[SamplerReplica], most_restarts: int) -> None:
        self.restarts: Counter[SamplerReplica] = Counter()
        self._servers = servers
        self._most_restarts = most_restarts
        self._down: dict[SamplerReplica, Exception | None] = {}
        """With the reason, if it will not come back."""
        self._closed = False

    @property
    def alive(self) -> list[SamplerReplica]:
        """None are while all are being replaced. If none ever will be, this raises."""
        down = dict(self._down)
        if len(down) == len(self._servers) and all(down.values()):
            reason = next(iter(down.values()))
            raise BurnishError(f"No sampler is left. {reason}") from reason
        return [server for server in self._servers if server not in down]

    def lose(self, server: SamplerReplica, error: SamplerLost) -> None:
        if server in self._down or self._closed:
            return
        if self.restarts[server] == self._most_restarts:
            why = f"It has been replaced {self._most_restarts} times (`placement.max_restarts`)."
            self._give_up(server, SamplerLost(f"{error}\n{why}"))
            return
        log.warning("%s\nIt is being replaced, and its prompts are asked again.", error)
        self._down[server] = None
        self.restarts[server] += 1
        threading.Thread(target=self._replace, args=(server,), daemon=True).start()

    def close(self) -> None:
        self._closed = True

    def _replace(self, server: SamplerReplica) -> None:
        try:
            server.replace()
        except Exception as error:
            self._give_up(server, error)
        else:
            del self._down[server]

    def _give_up(self, server: SamplerReplica, reason: Exception) -> None:
        self._down[server] = reason
        if not self._closed and any(not self._down.get(other) for other in self._servers):
            log.warning("%s\nThe run goes on without that sampler.", reason)
