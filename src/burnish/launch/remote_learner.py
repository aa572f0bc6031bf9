"""The driver's proxy for a model on the learner's ranks. To the loop it is a plain `Learner`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from burnish.config.scale import ParallelConfig
from burnish.distributed.load_balance import balance_groups
from burnish.distributed.parallel_dims import data_rank_of, reporting_ranks
from burnish.launch.learner_worker import LEARNER, LearnerWorker, ModelRole
from burnish.telemetry.metrics import sums
from burnish.types import Example, Loss, PendingSave, Scores, Trajectory, Update
from burnish.weight_sync.protocol import RemoteWeights, WeightTransfer
from burnish.workers.group import WorkerGroup
from burnish.workers.rpc import RpcCall

R = TypeVar("R")


@dataclass
class RemoteLearner:
    """Splits each batch across the data-parallel ranks, and merges their results."""

    ranks: WorkerGroup
    layout: ParallelConfig
    role: ModelRole
    group_size: int
    """The samples of one prompt. They stay on one rank, where they share its prefix."""
    sleep_samplers: Callable[[], None]
    """Frees the memory of samplers that share the learner's devices. Called before each pass."""
    transfer: WeightTransfer[Any]
    _changes: int = 0
    """How many times the weights have been updated or restored."""

    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        self.sleep_samplers()
        units = [[trajectory] for trajectory in trajectories]
        assignment = balance_groups(units, self.group_size, self.layout.data)
        batches = [[trajectories[n] for n in indices] for indices in assignment]
        results = self._call_per_data_rank(
            [LEARNER.rpc(LearnerWorker.score, self.role, batch) for batch in batches]
        )
        return _restore_order(units, assignment, [results[n] for n in reporting_ranks(self.layout)])

    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        self.sleep_samplers()
        self._changes += 1
        units = [example.trajectories for example in examples]
        assignment = balance_groups(units, self.group_size, self.layout.data)
        batches = [[examples[n] for n in indices] for indices in assignment]
        updates = self._call_per_data_rank(
            [LEARNER.rpc(LearnerWorker.update, self.role, batch, loss, lr) for batch in batches]
        )
        metrics = sums([update.metrics for update in updates])
        metrics["grad_norm"] = updates[0].metrics["grad_norm"]  # Every rank has the global norm.
        scores = [updates[rank].scores for rank in reporting_ranks(self.layout)]
        return Update(metrics, _restore_order(units, assignment, scores), updates[0].applied)

    def weights(self) -> RemoteWeights:
        changes = self._changes
        return RemoteWeights(self.ranks, self.transfer, lambda: self._changes == changes)

    def largest_weight(self) -> float:
        self.sleep_samplers()
        return max(self.ranks.call_all(LEARNER.rpc(LearnerWorker.largest_weight, self.role)))

    def save(self, folder: Path) -> PendingSave:
        self.ranks.call_all(LEARNER.rpc(LearnerWorker.snapshot, self.role))
        write = LEARNER.rpc(LearnerWorker.write_snapshot, self.role, folder)
        futures = [worker.call(write, queue="saving") for worker in self.ranks.workers]

        def finish() -> None:
            self.ranks.wait(futures)

        return finish

    def restore(self, folder: Path) -> None:
        self._changes += 1
        self.ranks.call_all(LEARNER.rpc(LearnerWorker.restore, self.role, folder), may_stall=True)

    def export(self, folder: Path) -> None:
        self.sleep_samplers()
        self.ranks.call_all(LEARNER.rpc(LearnerWorker.export, folder), may_stall=True)

    def _call_per_data_rank(self, calls: Sequence[RpcCall[R]]) -> list[R]:
        """Run `calls[n]` on every rank whose data-parallel index is n. Returns all the results."""
        indices = [data_rank_of(rank, self.layout) for rank in range(self.layout.ranks)]
        return self.ranks.call_per_rank([calls[index] for index in indices])


def _restore_order(
    units: Sequence[Sequence[Trajectory]],
    assignment: Sequence[Sequence[int]],
    results: Sequence[Sequence[Scores]],
) -> list[Scores]:
    """Return the scores in the order of `units`. `results[n]` covers those of `assignment[n]`."""
    by_unit = {
        index: list(islice(scores, len(units[index])))
        for indices, scores in zip(assignment, map(iter, results), strict=True)
        for index in indices
    }
    return [scores for index in range(len(units)) for scores in by_unit[index]]
