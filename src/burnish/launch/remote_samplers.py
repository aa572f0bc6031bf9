"""The built-in sampler in workers, as servers of a fleet, and how weights reach them."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from functools import partial
from itertools import count
from typing import Any

from burnish.errors import BurnishError, SamplerLost
from burnish.inference.partial_rollout import ResponseChunk
from burnish.inference.pool import SyncResult
from burnish.launch.learner_worker import RankSpec
from burnish.types import Request, Sampling
from burnish.workers.group import WorkerGroup
from burnish.workers.pool import WorkerPool
from burnish.workers.worker import WorkerError, WorkerHandle, WorkerRaised

Calls = Sequence[Future[Any]]
"""One to each of a sampler's workers."""


class _InWorkers:
    workers: Sequence[WorkerHandle]
    """Several if it is tensor-parallel. The first speaks for them."""
    _serving: str
    """Where its workers hold it."""
    _numbers = count()

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        turns: bool,
        emit: Callable[[ResponseChunk], None],
        stop: Future[None],
    ) -> None:
        first, number = self.workers[0], next(self._numbers)
        runs = self.each(f"{self._serving}.generate", number, requests, sampling, turns)
        stop.add_done_callback(
            lambda _: runs[0].done() or first.call(f"{self._serving}.stop", number, lane="stopping")
        )
        pieces: list[ResponseChunk | None] = []
        while None not in pieces:
            taking = first.call(f"{self._serving}.take", lane="taking")
            while not taking.done():  # it would wait for ever for another that has failed
                running = [run for run in runs[1:] if not run.done()]
                if any(run.exception() for run in runs[1:] if run not in running):
                    self.results(runs)
                wait([taking, *running], return_when=FIRST_COMPLETED)
            (pieces,) = self.results([taking])
            for piece in filter(None, pieces):
                emit(piece)
        self.results(runs)

    def end_session(self) -> None:
        self.results(self.each(f"{self._serving}.end_session"))

    def each(self, target: str, *arguments: Any) -> Calls:
        return [worker.call(target, *arguments) for worker in self.workers]

    def results(self, calls: Calls) -> list[Any]:
        done, _ = wait(calls, return_when=FIRST_EXCEPTION)
        for worker, call in zip(self.workers, calls, strict=False):
            if call in done and isinstance(error := call.exception(), WorkerError):
                raise self._failure(worker, calls, error) from None
        return [call.result() for call in calls]

    def _failure(self, worker: WorkerHandle, calls: Calls, error: WorkerError) -> BurnishError:
        """Our own errors stay what they are: they would come again from another sampler."""
        return _ours(error) or SamplerLost(f"{error}\n{worker.pulse.stack}".strip())


def _ours(error: WorkerError) -> BurnishError | None:
    return error.failure.as_ours() if isinstance(error, WorkerRaised) else None


class ColocatedSampler(_InWorkers):
    """It shares its ranks' processes, so it is lost only with the learner."""

    _serving = "rank.serving"

    def __init__(self, team: WorkerGroup, ranks: range) -> None:
        self._team, self.workers = team, [team.workers[rank] for rank in ranks]

    def sleep(self) -> None:
        self.results(self.each("rank.sleep"))

    def replace(self) -> None:
        raise NotImplementedError("the whole learner is restarted")

    def _failure(self, worker: WorkerHandle, calls: Calls, error: WorkerError) -> BurnishError:
        """With several ranks, the others are left waiting, and could not save."""
        return (_ours(error) if len(self.workers) == 1 else None) or self._team.failure(calls)


def wake_on_ranks(team: WorkerGroup, servers: Sequence[ColocatedSampler]) -> SyncResult:
    team.each("rank.wake")
    return SyncResult(0, {})


class DedicatedSampler(_InWorkers):
    _serving = "sampler.serving"

    def __init__(
        self, crew: WorkerPool, seats: range, team: WorkerGroup, briefing: RankSpec
    ) -> None:
        """This starts it loading. `connect` waits for that, and needs the learner to be there."""
        self._crew, self._seats, self._briefing = crew, seats, briefing
        self._team, self.ranks = team, [seat % len(team.workers) for seat in seats]
        """For each of its workers, the rank that sends to it."""
        self.links: list[str] = []
        self._load([crew.workers[seat] for seat in seats])

    def connect(self) -> None:
        self.results(self._loading)
        self.links = [f"link-{next(self._numbers)}" for _ in self.workers]
        for worker, rank, link in zip(self.workers, self.ranks, self.links, strict=True):
            # On a lane of its own, where the rank is left waiting if this sampler dies now.
            theirs = self._team.workers[rank].call("rank.connect", link, lane=link)
            ours = worker.call("sampler.connect", link)
            wait([theirs, ours], return_when=FIRST_EXCEPTION)
            if ours.done():
                self.results([ours])
            self._team.wait([theirs])

    def sleep(self) -> None:
        """Its devices are its own."""

    def replace(self) -> None:
        self._load([self._crew.start(seat) for seat in self._seats])
        self.connect()

    def _load(self, workers: Sequence[WorkerHandle]) -> None:
        self.workers, name = workers, f"sampler-{next(self._numbers)}"
        given = ("burnish.launch.sampler_worker:SamplerWorker", self._briefing, name)
        self._loading = [
            worker.call(*given, rank, keep="sampler", patient=True)
            for rank, worker in enumerate(workers)
        ]


def send_to_separate(team: WorkerGroup, servers: Sequence[DedicatedSampler]) -> SyncResult:
    """Both ends add up the bits of each weight, and the sums must agree."""
    receiving = [server.each("sampler.receive") for server in servers]
    for server, calls in zip(servers, receiving, strict=True):
        for worker, call in zip(server.workers, calls, strict=True):
            call.add_done_callback(partial(_kill_if_failed, worker))
    # Patient, or a rank would count as hung along with a sampler that it is waiting for.
    # NCCL would not notice that the other end is gone, so one that is known to be gets nothing.
    living = [server for server in servers if not any(w.failure for w in server.workers)]
    sent = team.each("rank.send", [x for server in living for x in server.links], patient=True)
    broken = {link: why for _, some in sent for link, why in some.items()}
    lost: dict[Any, SamplerLost] = {}
    for server, calls in zip(servers, receiving, strict=True):
        name = server.workers[0].name
        try:
            for link, call in zip(server.links, calls, strict=True):
                if link in broken and not call.done():
                    raise SamplerLost(f"{name} took no weights: {broken[link]}")
            if server.results(calls) != [sent[rank][0] for rank in server.ranks]:
                raise SamplerLost(f"{name} has other weights than it was sent.")
        except SamplerLost as error:
            lost[server] = error
    return SyncResult(sent[0][0].size, lost)


def _kill_if_failed(worker: WorkerHandle, call: Future[Any]) -> None:
    """That frees the rank that is sending to it."""
    if call.exception():
        threading.Thread(target=worker.kill, daemon=True).start()
