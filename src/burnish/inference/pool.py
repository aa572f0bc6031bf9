"""Many servers as one sampler, whose weights may change between any two tokens."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple, Protocol

from burnish.chat.chat_format import ChatFormat
from burnish.distributed.load_balance import balance_batches
from burnish.errors import BurnishError, SamplerLost
from burnish.inference.partial_rollout import (
    PartialRollout,
    ResponseChunk,
    drafts_for,
    requests_for,
)
from burnish.inference.replica_registry import ReplicaRegistry, SamplerReplica
from burnish.types import Deliver, Metrics, Request, Round, Sampling, TokenIds

_WAIT_SECONDS = 0.1


class SyncResult(NamedTuple):
    size: int
    """In bytes, for each server."""
    lost: Mapping[SamplerReplica, SamplerLost]


class WeightSource(Protocol):
    """The learner's weights, as they were at one moment."""

    def send(self, servers: Sequence[SamplerReplica]) -> SyncResult | None:
        """Load them, check them, and clear what was cached. None if they have changed since."""


class _Session(NamedTuple):
    sampling: Sampling
    turns: bool
    homes: dict[TokenIds, SamplerReplica]
    """Who sampled each sequence, and so may have it cached for the next turn."""


class SamplerPool:
    """A round is one or more *stretches*. A stretch ends when its responses do, when weights come,
    or when a server dies. The next asks for what is still missing, from prompts and tokens alone.
    """

    def __init__(
        self, servers: Sequence[SamplerReplica], chat: ChatFormat, most_restarts: int
    ) -> None:
        self._roster = ReplicaRegistry(servers, most_restarts)
        self._chat = chat
        self._source: WeightSource | None = None
        self._version = -1
        self._loaded: set[SamplerReplica] = set()
        """Those that are awake, and have the weights of that version."""
        self._one_session = threading.Lock()
        self._changed = threading.Condition()
        self._taken = self._closed = False
        self._urgent = 0
        self._stop: Future[None] = Future()
        self._tally: defaultdict[str, float] = defaultdict(float)
        self._idle_since: float | None = time.perf_counter()

    def load(self, weights: WeightSource, version: int) -> None:
        if version == self._version and self._loaded:
            self._source = weights
            return
        with self._taking(urgently=True):
            self._source, self._version, self._loaded = weights, version, set()
            self._catch_up()

    def sleep(self) -> None:
        with self._taking(urgently=True):
            self._on_each(list(self._loaded), lambda server: server.sleep())
            self._loaded.clear()

    @contextmanager
    def session(self, sampling: Sampling, turns: bool = False) -> Iterator[Round]:
        with self._one_session:
            yield partial(self._round, _Session(sampling, turns, {}))
            with self._taking(urgently=False):
                self._on_each(list(self._loaded), lambda server: server.end_session())

    def report(self) -> Metrics:
        """Since the last report."""
        with self._changed:
            self._note_idleness(idle=self._idle_since is not None)
            tally, self._tally = self._tally, defaultdict(float)
        names = ("time/sampler_idle", "time/sync", "sync/bytes")
        restarts = {"restarts/samplers": self._roster.restarts.total()}
        return {**{name: tally[name] for name in names}, **restarts}

    def close(self) -> None:
        self._roster.close()
        with self._changed:
            self._closed = True
            self._halt()
            self._changed.notify_all()

    def _round(self, session: _Session, requests: Sequence[Request], deliver: Deliver) -> None:
        missing = {n: drafts_for(request, session.sampling) for n, request in enumerate(requests)}

        @cache
        def prompt_text(place: int) -> str:
            return self._chat.decode(requests[place].prompt_ids, special=True)

        def take(server: SamplerReplica, place: int, piece: ResponseChunk) -> None:
            draft = next(draft for draft in missing[place] if draft.sample == piece.sample)
            draft.extend(piece, self._version, self._chat, session.sampling)
            if draft.finish:
                missing[place].remove(draft)
                if session.turns:
                    session.homes[(*draft.request.prompt_ids, *draft.tokens)] = server
                deliver(place, draft.sample, draft.trajectory(prompt_text(place), self._chat))

        while missing := {place: drafts for place, drafts in missing.items() if drafts}:
            with self._taking(urgently=False):
                if ready := self._catch_up():
                    self._stretch(session, _share_out(missing, ready, session.homes), take)
            if not ready:
                time.sleep(_WAIT_SECONDS)

    def _stretch(
        self,
        session: _Session,
        shares: Mapping[SamplerReplica, Sequence[tuple[int, Request]]],
        take: Callable[[SamplerReplica, int, ResponseChunk], None],
    ) -> None:
        events: queue.SimpleQueue[tuple[SamplerReplica, ResponseChunk | Future[None]]] = (
            queue.SimpleQueue()
        )

        def tell(server: SamplerReplica, event: ResponseChunk | Future[None]) -> None:
            events.put((server, event))

        self._note_idleness(idle=False)
        with ThreadPoolExecutor(len(shares), "burnish-fleet") as threads:
            try:
                for server, share in shares.items():
                    requests, emit = [request for _, request in share], partial(tell, server)
                    given = (requests, session.sampling, session.turns, emit, self._stop)
                    threads.submit(server.generate, *given).add_done_callback(emit)
                busy = len(shares)
                while busy:
                    server, event = events.get()
                    if isinstance(event, ResponseChunk):
                        take(server, shares[server][event.place][0], event)
                    else:
                        busy -= 1
                        self._settle(server, event)
            finally:
                self._halt()
                self._note_idleness(idle=True)

    def _catch_up(self) -> list[SamplerReplica]:
        """Those that can sample. One that is new, while the learner updates, waits for the next
        version."""
        alive = self._roster.alive
        if self._source and (behind := [server for server in alive if server not in self._loaded]):
            started = time.perf_counter()
            if sent := self._source.send(behind):
                self._loaded.update(behind)
                for server, error in sent.lost.items():
                    self._lose(server, error)
                self._tally["sync/bytes"] += sent.size * len(behind)
                self._tally["time/sync"] += time.perf_counter() - started
        return [server for server in alive if server in self._loaded]

    def _on_each(
        self, servers: Sequence[SamplerReplica], call: Callable[[SamplerReplica], None]
    ) -> None:
        with ThreadPoolExecutor(len(servers) or 1, "burnish-fleet") as threads:
            for server, done in [(server, threads.submit(call, server)) for server in servers]:
                self._settle(server, done)

    def _settle(self, server: SamplerReplica, done: Future[None]) -> None:
        try:
            done.result()
        except SamplerLost as error:
            self._lose(server, error)

    def _lose(self, server: SamplerReplica, error: SamplerLost) -> None:
        self._loaded.discard(server)
        self._roster.lose(server, error)

    @contextmanager
    def _taking(self, urgently: bool) -> Iterator[None]:
        """The servers, for this thread alone. If it is urgent, a stretch is stopped for it."""
        with self._changed:
            self._urgent += urgently
            try:
                if urgently:
                    self._halt()
                self._changed.wait_for(
                    lambda: self._closed or not (self._taken or (self._urgent and not urgently))
                )
            finally:
                self._urgent -= urgently
            if self._closed:
                raise BurnishError("Sampling has stopped.")
            self._taken, self._stop = True, Future()
        try:
            yield
        finally:
            with self._changed:
                self._taken = False
                self._changed.notify_all()

    def _halt(self) -> None:
        with suppress(InvalidStateError):
            self._stop.set_result(None)

    def _note_idleness(self, idle: bool) -> None:
        with self._changed:
            now = time.perf_counter()
            self._tally["time/sampler_idle"] += now - (self._idle_since or now)
            self._idle_since = now if idle else None


def _share_out(
    missing: Mapping[int, Sequence[PartialRollout]],
    servers: Sequence[SamplerReplica],
    homes: Mapping[TokenIds, SamplerReplica],
) -> dict[SamplerReplica, list[tuple[int, Request]]]:
    """Each server's requests, with the places of those that they are for. Groups stay whole."""
    asked = {place: drafts[0].request for place, drafts in missing.items()}
    chosen = {place: homes.get(r.prompt_ids[: r.continues]) for place, r in asked.items()}
    free = [place for place, server in chosen.items() if server not in servers]
    costs = [
        len(asked[place].prompt_ids) + sum(d.limit - len(d.tokens) for d in missing[place])
        for place in free
    ]
    for server, numbers in zip(servers, balance_batches(costs, len(servers)), strict=True):
        chosen |= {free[number]: server for number in numbers}
    return {
        server: [(place, request) for place in places for request in requests_for(missing[place])]
        for server in servers
        if (places := [place for place, home in chosen.items() if home is server])
    }
