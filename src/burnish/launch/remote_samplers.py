"""The driver's proxies for built-in samplers in workers. Each is a replica of a `SamplerPool`."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from itertools import count
from typing import Any, TypeVar

from burnish.errors import BurnishError, SamplerLost
from burnish.inference.partial_rollout import ResponseChunk
from burnish.inference.sampler_server import SamplerServer
from burnish.launch.learner_worker import SAMPLER_SERVER, RankSpec
from burnish.launch.sampler_worker import start_sampler_worker
from burnish.types import Request, Sampling
from burnish.weight_sync.colocated import COLOCATED_RECEIVER, ColocatedReceiver
from burnish.weight_sync.dedicated import (
    BUCKET_RECEIVER,
    BUCKET_SENDER,
    BucketReceiver,
    BucketSender,
)
from burnish.workers.group import WorkerGroup
from burnish.workers.handle import WorkerError, WorkerHandle
from burnish.workers.pool import WorkerPool
from burnish.workers.rpc import RpcCall, rpc

R = TypeVar("R")


class _RemoteSampler:
    """Forwards generation to the `SamplerServer` in each worker of one replica."""

    workers: Sequence[WorkerHandle]
    """Several if the sampler is tensor-parallel. The first one returns the responses."""
    _ids = count()

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        turns: bool,
        emit: Callable[[ResponseChunk], None],
        stop: Future[None],
    ) -> None:
        """Generate in the main queue, while other queues fetch the responses or stop it early."""
        first, number = self.workers[0], next(self._ids)
        runs = self.call_all(
            SAMPLER_SERVER.rpc(SamplerServer.generate, number, requests, sampling, turns)
        )
        stop_call = SAMPLER_SERVER.rpc(SamplerServer.stop, number)
        stop.add_done_callback(lambda _: runs[0].done() or first.call(stop_call, queue="stopping"))
        chunks: list[ResponseChunk | None] = []
        while None not in chunks:
            taking = first.call(SAMPLER_SERVER.rpc(SamplerServer.take), queue="taking")
            while not taking.done():  # The first rank would wait forever for one that has failed.
                running: list[Future[Any]] = [run for run in runs[1:] if not run.done()]
                if any(run.exception() for run in runs[1:] if run not in running):
                    self.wait(runs)
                wait([taking, *running], return_when=FIRST_COMPLETED)
            (chunks,) = self.wait([taking])
            for chunk in filter(None, chunks):
                emit(chunk)
        self.wait(runs)

    def end_session(self) -> None:
        self.wait(self.call_all(SAMPLER_SERVER.rpc(SamplerServer.end_session)))

    def call_all(self, call: RpcCall[R]) -> list[Future[R]]:
        """Send a call to each of the replica's workers, without waiting."""
        return [worker.call(call) for worker in self.workers]

    def wait(self, futures: Sequence[Future[R]]) -> list[R]:
        """Return the workers' results, or raise at the first failure."""
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        for worker, future in zip(self.workers, futures, strict=False):
            if future in done and isinstance(error := future.exception(), WorkerError):
                raise self._error_for(worker, futures, error) from None
        return [future.result() for future in futures]

    def _error_for(
        self, worker: WorkerHandle, futures: Sequence[Future[Any]], error: WorkerError
    ) -> BurnishError:
        """Report the sampler as lost, except for a `BurnishError`, which would only recur."""
        return error.as_burnish_error() or SamplerLost(f"{error}\n{worker.heartbeat.stack}".strip())


class ColocatedSampler(_RemoteSampler):
    """A replica inside some of the learner's ranks. If it dies, the learner has died too."""

    def __init__(self, ranks: WorkerGroup, indices: range) -> None:
        self._ranks, self.workers = ranks, [ranks.workers[index] for index in indices]

    def sleep(self) -> None:
        self.wait(self.call_all(COLOCATED_RECEIVER.rpc(ColocatedReceiver.sleep)))

    def replace(self) -> None:
        raise NotImplementedError("the whole learner is restarted")

    def _error_for(
        self, worker: WorkerHandle, futures: Sequence[Future[Any]], error: WorkerError
    ) -> BurnishError:
        """With several ranks any failure is fatal: the others are blocked, and could not save."""
        recoverable = error.as_burnish_error() if len(self.workers) == 1 else None
        return recoverable or self._ranks.record_failure(futures)


class DedicatedSampler(_RemoteSampler):
    """A replica in workers of its own, which can be replaced while the learner keeps running."""

    def __init__(
        self, worker_pool: WorkerPool, slots: range, ranks: WorkerGroup, spec: RankSpec
    ) -> None:
        """Start loading the model in the background. Call `connect` once the learner is built."""
        self._worker_pool, self._slots, self._ranks, self._spec = worker_pool, slots, ranks, spec
        self.source_ranks = [slot % len(ranks.workers) for slot in slots]
        """For each of its workers, the learner rank that sends it weights."""
        self.channels: list[str] = []
        self._start_loading([worker_pool.workers[slot] for slot in slots])

    def connect(self) -> None:
        """Wait for the model to load, and open a weight channel from a rank to each worker."""
        self.wait(self._loading)
        self.channels = [f"link-{next(self._ids)}" for _ in self.workers]
        for worker, rank, name in zip(self.workers, self.source_ranks, self.channels, strict=True):
            # The rank uses a new queue, which stays blocked if this sampler dies now.
            connect_sender = BUCKET_SENDER.rpc(BucketSender.connect, name)
            sender = self._ranks.workers[rank].call(connect_sender, queue=name)
            receiver = worker.call(BUCKET_RECEIVER.rpc(BucketReceiver.connect, name))
            wait([sender, receiver], return_when=FIRST_EXCEPTION)
            if receiver.done():
                self.wait([receiver])
            self._ranks.wait([sender])

    def sleep(self) -> None:
        """Do nothing, since it shares no device with the learner."""

    def replace(self) -> None:
        self._start_loading([self._worker_pool.start(slot) for slot in self._slots])
        self.connect()

    def _start_loading(self, workers: Sequence[WorkerHandle]) -> None:
        self.workers, name = workers, f"sampler-{next(self._ids)}"
        self._loading = [
            worker.call(rpc(start_sampler_worker, self._spec, name, rank), may_stall=True)
            for rank, worker in enumerate(workers)
        ]
