"""A pool of sampler replicas that acts as one sampler, with weight updates during generation."""

import asyncio
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from typing import Any

from burnish.chat.chat_format import ChatFormat
from burnish.errors import BurnishError, SamplerLost
from burnish.inference.partial_rollout import PartialRollout
from burnish.inference.replicas import ReplicaRegistry, SamplerReplica, call_each
from burnish.inference.stats import EngineStats
from burnish.plugins.awaiting import own_event_loop, run_coroutine
from burnish.protocols import Weights, WeightSource
from burnish.types import Metrics, Request, Trajectory

_POLL_SECONDS = 0.1
"""How long a request waits between checks for a ready replica, while all are restarting."""


class SamplerPool:
    """A `Sampler` that spreads requests over replicas, keeps their weights current, and retries.

    New weights abort the running requests, and a replica that dies fails the requests that it was
    running. Either way, `generate` requests the rest of the response again, with the tokens so far
    as a longer prompt. The weights can therefore change between any two tokens of a response.
    """

    def __init__(
        self, replicas: Sequence[SamplerReplica], chat: ChatFormat, max_restarts: int
    ) -> None:
        self._replicas, self._chat = replicas, chat
        self._registry = ReplicaRegistry(replicas, max_restarts, self._sync_replacement)
        self._lock = threading.Lock()
        """Held while the replicas receive weights or release memory."""
        self._source: WeightSource | None = None
        self._version = -1
        self._loaded: set[SamplerReplica] = set()
        """The replicas that are awake and have the weights of `_version`."""
        self._sessions: set[object] = set()
        self._failure: Future[BaseException] = Future()
        """Resolves to the pool's fatal error, which every later call raises."""
        self._metrics: defaultdict[str, float] = defaultdict(float)
        self._idle_since: float | None = time.perf_counter()
        # Only the event loop changes the attributes below.
        self._resumed = asyncio.Event()
        self._in_flight: Counter[SamplerReplica] = Counter()
        self._assigned: dict[Hashable, SamplerReplica] = {}
        """The replica that serves each group of requests, so that they share its prefix cache."""
        self._assigned_groups: Counter[SamplerReplica] = Counter()

    async def generate(self, request: Request) -> Trajectory:
        rollout = PartialRollout(request, self._chat)
        while not rollout.finish:
            replica = await self._choose_replica(request.group)
            version, restarts = self._version, self._registry.restarts[replica]
            try:
                with self._counting_request(replica):
                    rollout.extend(await replica.generate(rollout.next_request()), version)
            except SamplerLost as error:
                if restarts == self._registry.restarts[replica]:  # The replica is not yet replaced.
                    self._mark_lost({replica: error})
        return rollout.to_trajectory()

    def wait(self, futures: Collection[Future[Any]]) -> None:
        wait([*futures, self._failure], return_when=FIRST_COMPLETED)
        self._raise_if_failed()

    @contextmanager
    def session(self) -> Iterator[None]:
        """Return a context for the sampling of one step or evaluation.

        Such sessions may overlap. When the last one ends, the replicas drop their KV caches.
        """
        self._sessions.add(session := object())
        try:
            yield
        except BaseException:
            with suppress(BurnishError):  # Report the first error, not this one.
                self._end_session(session)
            raise
        self._end_session(session)

    def load(self, weights: Weights, version: int) -> None:
        """Send a new version of the weights to all replicas, interrupting any generation."""
        assert not isinstance(weights, Iterable), "replicas get their weights from workers"
        if version == self._version and self._source:
            with self._lock:
                self._source = weights
                self._sync_stale_replicas()
            return
        with self._paused():
            self._source, self._version, self._loaded = weights, version, set()
            self._sync_stale_replicas()

    def sleep(self) -> None:
        """Make the replicas release their device memory, until they next receive weights."""
        if self._source:
            with self._paused():
                self._call_loaded(lambda replica: replica.sleep())
                self._source, self._loaded = None, set()

    def pop_metrics(self) -> Metrics:
        return run_coroutine(self._take_engine_stats()).metrics()

    def report(self) -> Metrics:
        """Return the idle time and weight sync cost since the last call, and the total restarts."""
        metrics = run_coroutine(self._take_metrics())
        names = ("time/sampler_idle", "time/sync", "sync/bytes")
        restarts = {"restarts/samplers": self._registry.restarts.total()}
        return {**{name: metrics[name] for name in names}, **restarts}

    def close(self) -> None:
        """Make every thread and coroutine that waits for the replicas raise an error."""
        self._registry.close()
        self._fail(BurnishError("Sampling has stopped, because the run is shutting down."))

    async def _choose_replica(self, group: Hashable) -> SamplerReplica:
        """Wait until sampling is possible. Returns the group's replica, or the least busy one."""
        while True:
            await self._resumed.wait()
            self._raise_if_failed()
            ready = [replica for replica in self._registry.alive if replica in self._loaded]
            if ready and self._resumed.is_set():
                break
            await asyncio.sleep(_POLL_SECONDS)
        if self._assigned.get(group) not in ready:
            chosen = min(ready, key=lambda x: (self._in_flight[x], self._assigned_groups[x]))
            self._assigned[group] = chosen
            self._assigned_groups[chosen] += 1
        return self._assigned[group]

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Abort all running requests, and hold back new ones until the block ends."""
        self._raise_if_failed()
        with self._lock:
            try:
                run_coroutine(self._pause())
                yield
            finally:
                own_event_loop().call_soon_threadsafe(self._resumed.set)

    async def _pause(self) -> None:
        async def abort_all(replica: SamplerReplica) -> None:
            try:
                await replica.abort_all()
            except SamplerLost as error:
                self._mark_lost({replica: error})

        self._resumed.clear()
        self._assigned.clear()
        self._assigned_groups.clear()
        await asyncio.gather(*map(abort_all, list(self._loaded)))

    def _end_session(self, session: object) -> None:
        self._sessions.remove(session)
        if not self._sessions:
            with self._paused():
                self._call_loaded(lambda replica: replica.end_session())

    def _sync_stale_replicas(self) -> None:
        """Send the current weights to the replicas that lack them.

        A replica that joins while the learner is updating has to wait for the next version.
        """
        if self._source and (stale := [x for x in self._registry.alive if x not in self._loaded]):
            started = time.perf_counter()
            if result := self._source.send(stale):
                self._loaded.update(replica for replica in stale if replica not in result.lost)
                self._mark_lost(result.lost)
                self._metrics["sync/bytes"] += result.size * len(stale)
                self._metrics["time/sync"] += time.perf_counter() - started

    def _sync_replacement(self) -> None:
        """Send the weights to a restarted replica, without pausing the other replicas."""
        try:
            with self._lock:
                self._sync_stale_replicas()
        except Exception as error:
            self._fail(error)

    def _call_loaded(self, call: Callable[[SamplerReplica], None]) -> None:
        _, lost = call_each(list(self._loaded), call)
        self._mark_lost(lost)

    def _mark_lost(self, lost: Mapping[SamplerReplica, SamplerLost]) -> None:
        for replica, error in lost.items():
            self._loaded.discard(replica)
            self._registry.mark_lost(replica, error)

    def _fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self._failure.set_result(error)

    def _raise_if_failed(self) -> None:
        if self._failure.done():
            raise self._failure.result()

    @contextmanager
    def _counting_request(self, replica: SamplerReplica) -> Iterator[None]:
        self._count_in_flight(replica, 1)
        try:
            yield
        finally:
            self._count_in_flight(replica, -1)

    def _count_in_flight(self, replica: SamplerReplica, change: int) -> None:
        self._in_flight[replica] += change
        self._record_idle_time()

    def _record_idle_time(self) -> None:
        now = time.perf_counter()
        self._metrics["time/sampler_idle"] += now - (self._idle_since or now)
        self._idle_since = None if self._in_flight.total() else now

    async def _take_metrics(self) -> Mapping[str, float]:
        self._record_idle_time()
        metrics, self._metrics = self._metrics, defaultdict(float)
        return metrics

    async def _take_engine_stats(self) -> EngineStats:
        total = EngineStats()
        for replica in self._replicas:
            total.add(replica.stats.take())
        return total
