"""Weight sync to the built-in sampler when it runs inside the learner's ranks.

Sampling and training take turns on each device. If the policy is sharded, each rank gathers a copy
for its sampler before a rollout. The copy is freed before the update, unless CUDA graphs use it and
the memory budget has room to keep it. An unsharded policy is not copied.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from burnish.distributed.sampler_parallel import PieceSelector
from burnish.inference.replicas import SamplerReplica
from burnish.inference.sampler_server import SamplerServer
from burnish.model.cast_weights import choose_storage_dtypes
from burnish.model.device import release_memory
from burnish.model.network import Network
from burnish.protocols import SyncResult
from burnish.types import NamedWeights
from burnish.workers.handle import WorkerGroup
from burnish.workers.rpc import WorkerObject

COLOCATED_RECEIVER: "WorkerObject[ColocatedReceiver]" = WorkerObject("colocated_receiver")


@dataclass(frozen=True)
class ColocatedTransfer:
    """The driver's side of weight sync to samplers that run inside the learner's ranks.

    `send` wakes every sampler, not only `replicas`, since all ranks must gather the weights
    together.
    """

    ranks: WorkerGroup

    def send(self, replicas: Sequence[SamplerReplica]) -> SyncResult[SamplerReplica]:
        self.ranks.call_all(COLOCATED_RECEIVER.rpc(ColocatedReceiver.wake))
        return SyncResult(0, {})


@dataclass(frozen=True)
class ColocatedReceiver:
    """Fills and frees the weights of the sampler that shares a learner rank's process."""

    server: SamplerServer
    policy_weights: Callable[[], NamedWeights]
    copy: "InferenceCopy | None"
    """The sampler's copy of the model, or None if it uses the policy's own parameters."""
    device: torch.device

    def wake(self) -> None:
        """Give the sampler the policy's current weights."""
        self.sleep()
        if self.copy:
            self.copy.fill(self.policy_weights(), self.device)

    def sleep(self) -> None:
        """Free the sampler's KV cache and, unless they stay allocated, its weights."""
        self.server.end_session()
        if self.copy:
            self.copy.free(self.device)


@dataclass
class InferenceCopy:
    """A sampler's copy of a sharded model, whose parameters are filled before each rollout."""

    network: Network
    shard_of: PieceSelector = lambda name, whole: whole
    """Selects this rank's shard of a weight, if the sampler is tensor-parallel."""
    stays_allocated: bool = False
    """Whether the weights are overwritten in place and never freed, so CUDA graphs stay valid."""
    _is_kept: bool = field(default=False, init=False)
    """Whether `stays_allocated` is set and the weights have been filled at least once."""

    def fill(self, weights: NamedWeights, device: torch.device) -> None:
        """Gather the weights into this copy, in the compute dtype. All ranks must call this."""
        module = self.network.module
        own = dict(module.named_parameters())
        dtypes = choose_storage_dtypes(module, self.network.dtype, sharded=True)
        for name, whole in weights:
            piece = self.shard_of(name, whole)
            if self._is_kept:
                own[name].data.copy_(piece)
            else:
                own[name].data = piece.to(device, dtypes[name], copy=self.stays_allocated)
        self._is_kept = self.stays_allocated

    def free(self, device: torch.device) -> None:
        """Free the weights, unless they stay allocated."""
        if self._is_kept:
            return
        for weight in self.network.module.parameters():
            weight.data = torch.empty(0, device=device)
        release_memory(device)
