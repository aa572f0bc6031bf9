"""Weight sync to the built-in sampler when it runs inside the learner's ranks.

Sampling and training take turns on each device. If the policy is sharded, each rank gathers a copy
for its sampler before a rollout, and frees it before the update. Otherwise nothing is copied.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from burnish.inference.replica_registry import SamplerReplica
from burnish.inference.sampler_server import SamplerServer
from burnish.types import NamedWeights, SyncResult
from burnish.weight_sync.inference_copy import InferenceCopy
from burnish.workers.group import WorkerGroup
from burnish.workers.rpc import WorkerObject

COLOCATED_RECEIVER: "WorkerObject[ColocatedReceiver]" = WorkerObject("colocated_receiver")


@dataclass(frozen=True)
class ColocatedTransfer:
    """The driver's side. Gathering is a collective, so it always wakes every rank's sampler."""

    ranks: WorkerGroup

    def send(self, replicas: Sequence[SamplerReplica]) -> SyncResult[SamplerReplica]:
        self.ranks.call_all(COLOCATED_RECEIVER.rpc(ColocatedReceiver.wake))
        return SyncResult(0, {})


@dataclass(frozen=True)
class ColocatedReceiver:
    """A rank's side: it fills and frees the weights of the sampler in the same process."""

    server: SamplerServer
    policy_weights: Callable[[], NamedWeights]
    copy: InferenceCopy | None
    """None if the sampler uses the policy's own parameters."""
    device: torch.device

    def wake(self) -> None:
        """Give the sampler the policy's current weights."""
        self.sleep()
        if self.copy:
            self.copy.fill(self.policy_weights(), self.device)

    def sleep(self) -> None:
        """Free the sampler's KV cache and its copy of the weights, for the learner to use."""
        self.server.end_session()
        if self.copy:
            self.copy.empty(self.device)
