"""The built-in sampler in workers, as servers of a fleet, and how weights reach them."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from itertools import count
from typing import Any

from burnish.errors import BurnishError, SamplerLost
from burnish.launch.rank import Briefing
from burnish.launch.workers.crew import Crew
from burnish.launch.workers.team import Team
from burnish.launch.workers.worker import Raised, Worker, WorkerError
from burnish.samplers.drafts import Piece
from burnish.samplers.fleet import Sent
from burnish.types import Request, Sampling


class _InWorker:
    worker: Worker
    _serving: str
    """Where its worker holds it."""
    _numbers = count()

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        turns: bool,
        emit: Callable[[Piece], None],
        stop: Future[None],
    ) -> None:
        worker, number = self.worker, next(self._numbers)
        run = worker.call(f"{self._serving}.generate", number, requests, sampling, turns)
        stop.add_done_callback(
            lambda _: run.done() or worker.call(f"{self._serving}.stop", number, lane="stopping")
        )
        pieces: list[Piece | None] = []
        while None not in pieces:
            pieces = self.result(worker.call(f"{self._serving}.take", lane="taking"))
            for piece in filter(None, pieces):
                emit(piece)
        self.result(run)

    def end_session(self) -> None:
        self.result(self.worker.call(f"{self._serving}.end_session"))

    def result(self, call: Future[Any]) -> Any:
        """Our own errors stay what they are: they would come again from another sampler."""
        try:
            return call.result()
        except WorkerError as error:
            ours = error.failure.as_ours() if isinstance(error, Raised) else None
            raise ours or self._lost(call, error) from None

    def _lost(self, call: Future[Any], error: WorkerError) -> BurnishError:
        return SamplerLost(f"{error}\n{self.worker.pulse.stack}".strip())


class OnRank(_InWorker):
    """It shares a rank's process, so it is lost only with the learner."""

    _serving = "rank.serving"

    def __init__(self, team: Team, rank: int) -> None:
        self._team, self.worker = team, team.workers[rank]

    def sleep(self) -> None:
        self.result(self.worker.call("rank.sleep"))

    def replace(self) -> None:
        raise NotImplementedError("the whole learner is restarted")

    def _lost(self, call: Future[Any], error: WorkerError) -> BurnishError:
        return self._team.failure([call])


def wake_on_ranks(team: Team, servers: Sequence[OnRank]) -> Sent:
    team.each("rank.wake")
    return Sent(0, {})


class Separate(_InWorker):
    _serving = "sampler.serving"

    def __init__(self, crew: Crew, seat: int, team: Team, briefing: Briefing) -> None:
        """This starts it loading. `connect` waits for that, and needs the learner to be there."""
        self._crew, self._seat, self._briefing = crew, seat, briefing
        self._team, self.rank = team, seat % len(team.workers)
        self.link = ""
        self._load(crew.workers[seat])

    def connect(self) -> None:
        self.result(self._loading)
        self.link = f"link-{next(self._numbers)}"
        # On a lane of its own, where the rank is left waiting if this sampler dies now.
        theirs = self._team.workers[self.rank].call("rank.connect", self.link, lane=self.link)
        ours = self.worker.call("sampler.connect", self.link)
        wait([theirs, ours], return_when=FIRST_EXCEPTION)
        if ours.done():
            self.result(ours)
        self._team.wait([theirs])

    def sleep(self) -> None:
        """Its device is its own."""

    def replace(self) -> None:
        self._load(self._crew.start(self._seat))
        self.connect()

    def _load(self, worker: Worker) -> None:
        self.worker, target = worker, "burnish.launch.rank:LoneSampler"
        self._loading = worker.call(target, self._briefing, keep="sampler", patient=True)


def send_to_separate(team: Team, servers: Sequence[Separate]) -> Sent:
    """Both ends add up the bits of each weight, and the sums must agree."""
    receiving = [server.worker.call("sampler.receive") for server in servers]
    for server, call in zip(servers, receiving, strict=True):
        call.add_done_callback(partial(_kill_if_failed, server.worker))
    # Patient, or a rank would count as hung along with a sampler that it is waiting for.
    results = team.each("rank.send", [server.link for server in servers], patient=True)
    lost: dict[Any, SamplerLost] = {}
    for server, call in zip(servers, receiving, strict=True):
        receipt, broken = results[server.rank]
        try:
            if server.link in broken and not call.done():
                raise SamplerLost(f"{server.worker.name} took no weights: {broken[server.link]}")
            if server.result(call) != receipt:
                raise SamplerLost(f"{server.worker.name} has other weights than it was sent.")
        except SamplerLost as error:
            lost[server] = error
    return Sent(results[0][0].size, lost)


def _kill_if_failed(worker: Worker, call: Future[Any]) -> None:
    """That frees the rank that is sending to it."""
    if call.exception():
        threading.Thread(target=worker.kill, daemon=True).start()
