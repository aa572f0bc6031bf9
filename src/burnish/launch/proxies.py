"""The driver's proxies for the learner and samplers in workers. The loop uses them as if local."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar

from burnish.config.scale import ParallelConfig
from burnish.distributed.data_parallel import balance_groups
from burnish.distributed.parallel_dims import data_rank_of, reporting_ranks
from burnish.errors import BurnishError
from burnish.inference.sampler_server import RemoteSampler
from burnish.launch.worker_roles import (
    LEARNER,
    MODELS,
    LearnerWorker,
    ModelRole,
    RankSpec,
    start_sampler_worker,
)
from burnish.learner.torch_learner import TorchLearner
from burnish.protocols import Learner, PendingSave, Replica, SyncResult
from burnish.telemetry.metrics import sums
from burnish.types import Example, Loss, Metrics, Scores, Trajectory, Update
from burnish.weight_sync import WeightTransfer
from burnish.weight_sync.colocated import COLOCATED_RECEIVER, ColocatedReceiver
from burnish.weight_sync.dedicated import DedicatedTransfer
from burnish.workers.handle import WorkerError, WorkerGroup, WorkerHandle
from burnish.workers.pool import WorkerPool
from burnish.workers.rpc import RpcCall, WorkerObject, rpc

R = TypeVar("R")

_sampler_numbers = count()


@dataclass
class RemoteLearner:
    """A `Learner` that splits each batch across data-parallel ranks, and merges their results."""

    ranks: WorkerGroup
    layout: ParallelConfig
    role: ModelRole
    group_size: int
    """The number of samples per prompt. A group stays on one rank, so its samples can share the
    computation of their prompt."""
    sleep_samplers: Callable[[], None]
    """Frees the memory of samplers that share the learner's devices. Called before each pass."""
    transfer: WeightTransfer[Any]
    revision: int = 0
    """How many times the weights have been updated or restored."""

    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        self.sleep_samplers()
        units = [[trajectory] for trajectory in trajectories]
        assignment = balance_groups(units, self.group_size, self.layout.data)
        batches = [[trajectories[n] for n in indices] for indices in assignment]
        calls = [MODELS[self.role].rpc(Learner.score, batch) for batch in batches]
        results = self._call_per_data_rank(calls)
        return _restore_order(units, assignment, [results[n] for n in reporting_ranks(self.layout)])

    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        self.sleep_samplers()
        self.revision += 1
        units = [example.trajectories for example in examples]
        assignment, batches = self._balance(examples)
        calls = [MODELS[self.role].rpc(Learner.update, batch, loss, lr) for batch in batches]
        updates = self._call_per_data_rank(calls)
        metrics = sums([update.metrics for update in updates])
        metrics["grad_norm"] = updates[0].metrics["grad_norm"]  # Every rank has the global norm.
        scores = [updates[rank].scores for rank in reporting_ranks(self.layout)]
        return Update(metrics, _restore_order(units, assignment, scores), updates[0].applied)

    def accumulate(self, examples: Sequence[Example], loss: Loss, first: bool) -> Metrics:
        """Run `TorchLearner.accumulate` on the ranks, and add up their metrics."""
        self.sleep_samplers()
        model, (_, batches) = WorkerObject[TorchLearner](self.role), self._balance(examples)
        calls = [model.rpc(TorchLearner.accumulate, batch, loss, first) for batch in batches]
        return sums(self._call_per_data_rank(calls))

    def step(self, lr: float) -> Metrics:
        """Run `TorchLearner.step` on the ranks. Each of them gets the global gradient norm."""
        self.sleep_samplers()
        self.revision += 1
        model = WorkerObject[TorchLearner](self.role)
        return self.ranks.call_all(model.rpc(TorchLearner.step, lr))[0]

    def weights(self) -> "RemoteWeights":
        return RemoteWeights(self, self.revision)

    def largest_weight(self) -> float:
        self.sleep_samplers()
        return max(self.ranks.call_all(MODELS[self.role].rpc(Learner.largest_weight)))

    def save(self, folder: Path) -> PendingSave:
        self.ranks.call_all(LEARNER.rpc(LearnerWorker.snapshot, self.role))
        write = LEARNER.rpc(LearnerWorker.write_snapshot, self.role, folder)
        futures = [worker.call(write, queue="saving") for worker in self.ranks.workers]

        def finish() -> None:
            self.ranks.wait(futures)

        return finish

    def restore(self, folder: Path) -> None:
        self.revision += 1
        self.ranks.call_all(MODELS[self.role].rpc(Learner.restore, folder), may_stall=True)

    def export(self, folder: Path) -> None:
        self.sleep_samplers()
        self.ranks.call_all(LEARNER.rpc(LearnerWorker.export, folder), may_stall=True)

    def _balance(self, examples: Sequence[Example]) -> tuple[list[list[int]], list[list[Example]]]:
        """Return each data-parallel rank's indices into `examples`, and its examples."""
        units = [example.trajectories for example in examples]
        assignment = balance_groups(units, self.group_size, self.layout.data)
        return assignment, [[examples[n] for n in indices] for indices in assignment]

    def _call_per_data_rank(self, calls: Sequence[RpcCall[R]]) -> list[R]:
        """Run `calls[n]` on every rank whose data-parallel index is n. Returns all the results."""
        indices = [data_rank_of(rank, self.layout) for rank in range(self.layout.ranks)]
        return self.ranks.call_per_rank([calls[index] for index in indices])


@dataclass(frozen=True)
class RemoteWeights:
    """A handle on one version of the learner's weights, which stay on the ranks until sent."""

    learner: RemoteLearner
    revision: int

    def send(self, replicas: Sequence[Replica]) -> SyncResult[Replica] | None:
        learner = self.learner
        if learner.revision != self.revision:  # Check first, since an update holds the lock.
            return None
        with learner.ranks.lock:
            return learner.transfer.send(replicas) if learner.revision == self.revision else None


def _restore_order(
    units: Sequence[Sequence[Trajectory]],
    assignment: Sequence[Sequence[int]],
    results: Sequence[Sequence[Scores]],
) -> list[Scores]:
    """Put the ranks' scores back in input order. Rank n scored the `units` in `assignment[n]`."""
    by_unit = {
        index: list(islice(scores, len(units[index])))
        for indices, scores in zip(assignment, map(iter, results), strict=True)
        for index in indices
    }
    return [scores for index in range(len(units)) for scores in by_unit[index]]


class ColocatedSampler(RemoteSampler):
    """A sampler replica that runs in the learner's own processes, and so dies with the learner."""

    def __init__(self, ranks: WorkerGroup, indices: range) -> None:
        super().__init__([ranks.workers[index] for index in indices])
        self._ranks = ranks

    def sleep(self) -> None:
        self.wait(self.call_all(COLOCATED_RECEIVER.rpc(ColocatedReceiver.sleep)))

    def replace(self) -> None:
        raise NotImplementedError("the whole learner is restarted")

    def _error_for(
        self, worker: WorkerHandle, futures: Sequence[Future[Any]], error: WorkerError
    ) -> BurnishError:
        """Return the error to raise for a failed call.

        If the sampler has several ranks, any error is fatal, because the other ranks stay blocked.
        """
        recoverable = error.burnish_error if len(self.workers) == 1 else None
        return recoverable or self._ranks.record_failure(futures)


class DedicatedSampler(RemoteSampler):
    """A sampler replica in its own workers. It can be replaced while the learner keeps running."""

    def __init__(
        self, worker_pool: WorkerPool, slots: range, transfer: DedicatedTransfer, spec: RankSpec
    ) -> None:
        """Start loading the model in the background. Call `connect` once the learner is built."""
        super().__init__([])
        self._worker_pool, self._slots = worker_pool, slots
        self._transfer, self._spec = transfer, spec
        self._start_loading([worker_pool.workers[slot] for slot in slots])

    def connect(self) -> None:
        """Wait for the model to load, and connect to the learner ranks that send it weights."""
        self.wait(self._loading)
        self._transfer.connect(self, self._slots)

    def sleep(self) -> None:
        """Do nothing. A dedicated sampler has its own devices, so it need not free their memory."""

    def replace(self) -> None:
        self._start_loading([self._worker_pool.start(slot) for slot in self._slots])
        self.connect()

    def _start_loading(self, workers: Sequence[WorkerHandle]) -> None:
        self.workers, name = workers, f"sampler-{next(_sampler_numbers)}"
        self._loading = [
            worker.call(rpc(start_sampler_worker, self._spec, name, rank), may_stall=True)
            for rank, worker in enumerate(workers)
        ]
