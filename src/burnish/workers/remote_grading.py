"""Reward processes on a cluster: each worker starts some beside itself, and passes orders on."""

import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import count
from typing import Any
from weakref import WeakSet

from burnish.config.schema import GradingConfig
from burnish.errors import BurnishError, LearnerLost
from burnish.plugins.shipping import SourceBundle
from burnish.rewards.grading import MOST_WORKERS
from burnish.rewards.process_pool import GradingPool, Outcome
from burnish.rewards.worker import GradingRequest
from burnish.workers.pool import WorkerPool
from burnish.workers.worker import WorkerError, WorkerHandle, WorkerRaised


def spread_workers(
    crew: WorkerPool, config: GradingConfig, shipment: SourceBundle
) -> GradingPool | None:
    usual = len(crew.seats) * min(crew.pool.cpus, MOST_WORKERS)
    number = usual if config.workers == "auto" else config.workers
    return GradingPool(number, _OnCrew(crew, config.timeout, shipment)) if number else None


class _OnCrew:
    def __init__(self, crew: WorkerPool, seconds: float, shipment: SourceBundle) -> None:
        self._crew, self._seconds = crew, seconds
        self._shipment = shipment
        self._equipped: WeakSet[WorkerHandle] = WeakSet()
        self._numbers, self._thread = count(), threading.local()
        self._closed: Future[Any] = Future()

    def grade(self, order: GradingRequest) -> Outcome:
        """If a worker is lost, that is not the response's fault, so the next one is asked."""
        if not hasattr(self._thread, "number"):
            self._thread.number = next(self._numbers)
        number, seats = self._thread.number, len(self._crew.seats)
        for seat in range(number, number + seats):
            worker = self._crew.workers[seat % seats]
            if not worker.started and seat % seats:  # a replacement may be waiting for a node
                continue
            try:
                return self._ask(worker, f"grading-{number}", order)
            except WorkerRaised as error:
                raise BurnishError(str(error)) from None
            except WorkerError:
                continue
        raise LearnerLost(str(self._crew.workers[0].failure))

    def close(self) -> None:
        self._closed.set_result(None)

    def _ask(self, worker: WorkerHandle, lane: str, order: GradingRequest) -> Outcome:
        if worker not in self._equipped:
            self._wait(worker.call("burnish.plugins.shipping:receive", self._shipment, lane=lane))
            self._equipped.add(worker)
        target = "burnish.rewards.process_pool:grade_here"
        return self._wait(worker.call(target, order, self._seconds, lane=lane))

    def _wait(self, call: Future[Outcome]) -> Outcome:
        wait([call, self._closed], return_when=FIRST_COMPLETED)
        if not call.done():
            raise BurnishError("Grading has stopped.")
        return call.result()
