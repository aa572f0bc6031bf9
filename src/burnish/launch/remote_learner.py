"""A model on the learner's ranks, as a `Learner` for the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from burnish.config.scale import ParallelConfig
from burnish.distributed.load_balance import balance_groups
from burnish.distributed.parallel_dims import data_rank_of, reporters
from burnish.inference.pool import SyncResult
from burnish.inference.replica_registry import SamplerReplica
from burnish.telemetry.metrics import sums
from burnish.types import Example, Loss, PendingSave, Scores, Trajectory, Update
from burnish.workers.group import WorkerGroup

Transfer = Callable[[Sequence[Any]], SyncResult]
"""Takes servers of the kind that it was made for."""


@dataclass
class RemoteLearner:
    team: WorkerGroup
    layout: ParallelConfig
    role: str
    """Which of a rank's `Models` it is."""
    group_size: int
    make_room: Callable[[], None] = lambda: None
    """Called before a pass, for samplers that share the devices."""
    transfer: Transfer | None = None
    changes: int = 0

    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        self.make_room()
        units = [[trajectory] for trajectory in trajectories]
        hands = balance_groups(units, self.group_size, self.layout.data)
        parts = self._on_ranks("score", [([trajectories[n] for n in hand],) for hand in hands])
        return _in_order(units, hands, [parts[rank] for rank in reporters(self.layout)])

    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        self.make_room()
        self.changes += 1
        units = [example.trajectories for example in examples]
        hands = balance_groups(units, self.group_size, self.layout.data)
        shares = [([examples[n] for n in hand], loss, lr) for hand in hands]
        parts: list[Update] = self._on_ranks("update", shares)
        metrics = sums([part.metrics for part in parts])
        metrics["grad_norm"] = parts[0].metrics["grad_norm"]  # each has that of the whole
        scores = _in_order(units, hands, [parts[rank].scores for rank in reporters(self.layout)])
        return Update(metrics, scores, parts[0].applied)

    def weights(self) -> "_Weights":
        return _Weights(self, self.changes)

    def largest_weight(self) -> float:
        self.make_room()
        return max(self.team.each(f"rank.models.{self.role}.largest_weight"))

    def save(self, folder: Path) -> PendingSave:
        self.team.each("rank.snapshot", self.role)
        given = ("rank.write_snapshot", self.role, folder)
        calls = [worker.call(*given, lane="saving") for worker in self.team.workers]

        def finish() -> None:
            self.team.wait(calls)

        return finish

    def restore(self, folder: Path) -> None:
        self.changes += 1
        self.team.each(f"rank.models.{self.role}.restore", folder, patient=True)

    def export(self, folder: Path) -> None:
        self.make_room()
        self.team.each("rank.export", folder, patient=True)

    def _on_ranks(self, method: str, shares: Sequence[Sequence[Any]]) -> list[Any]:
        given = [shares[data_rank_of(rank, self.layout)] for rank in range(self.layout.ranks)]
        return self.team.map(f"rank.models.{self.role}.{method}", given)


@dataclass(frozen=True)
class _Weights:
    learner: RemoteLearner
    changes: int

    def send(self, servers: Sequence[SamplerReplica]) -> SyncResult | None:
        learner = self.learner
        assert learner.transfer
        if learner.changes != self.changes:  # so as not to wait for an update to end
            return None
        with learner.team.lock:
            return learner.transfer(servers) if learner.changes == self.changes else None


def _in_order(
    units: Sequence[Sequence[Trajectory]],
    hands: Sequence[Sequence[int]],
    results: Sequence[Sequence[Scores]],
) -> list[Scores]:
    found = {
        number: list(islice(scores, len(units[number])))
        for hand, scores in zip(hands, map(iter, results), strict=True)
        for number in hand
    }
    return [scores for number in range(len(units)) for scores in found[number]]
