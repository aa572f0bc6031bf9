"""What `train.backend` chooses: how ranks hold a model, run its passes and step its weights.

Micro-batches, losses and checkpoints are the same for all. Any backend but the default is a folder
of `burnish.backends`, whose `BACKEND` is a subclass of this one.
"""

from typing import NamedTuple

from transformers import PreTrainedModel

from burnish.config.schema import Config
from burnish.distributed.parallel_dims import ParallelDims
from burnish.learner.forward_backward import ForwardBackward
from burnish.learner.optimizer import STATES_PER_PARAMETER, Optimizer, TorchOptimizer
from burnish.learner.sharded_model import ModelPlacement, ShardedPlacement
from burnish.memory.parameter_counts import count_kinds, gathered_bytes, pieces_on
from burnish.model.network import Network


class ParameterCounts(NamedTuple):
    """The parameters of all a run's models, as multiples of the policy's."""

    trained: float
    frozen: float


class ResidentMemory(NamedTuple):
    """Float32 values on a rank's device for each parameter of the policy, besides a sampler's."""

    sampling: float
    training: float


class Backend:
    """The classes of `transformers`, under FSDP2."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    def recomputes(self) -> bool:
        """Whether it recomputes every layer when asked to. Micro-batches are sized by that."""
        return True

    def admit(self, policy: PreTrainedModel, teacher: PreTrainedModel | None) -> None:
        """Refuse or announce what it lacks, before any worker starts. The models are skeletons."""

    def hold(self, neighbours: int, grid: ParallelDims) -> ModelPlacement:
        """All ranks call this."""
        return ShardedPlacement(neighbours, grid)

    def settle(
        self, holding: ModelPlacement, network: Network
    ) -> tuple[ForwardBackward, Optimizer]:
        """As `ModelPlacement.settle`, for a model that is trained."""
        passes, config = holding.settle(network), self.config
        return passes, TorchOptimizer(passes, config.train, config.parallel.offload == "optimizer")

    def resident(
        self, holding: ModelPlacement, policy: Network, census: ParameterCounts
    ) -> ResidentMemory:
        config = self.config
        offload = config.parallel.offload if policy.device.type != "cpu" else "none"
        states = STATES_PER_PARAMETER[config.train.optimizer] if offload == "none" else 0
        values = 0 if offload == "parameters" else census.trained * (2 + states) + census.frozen
        copies = values / holding.shards
        return ResidentMemory(copies, copies + (self._gathered(policy) if config.sharded else 0))

    def _gathered(self, policy: Network) -> float:
        """What FSDP2 holds whole, on the stage that has the most."""
        layout = self.config.parallel
        kinds = count_kinds(policy.module, layout)
        stages = (pieces_on(kinds, layout, stage) for stage in range(layout.pipeline))
        most = max(gathered_bytes(x, policy.dtype.itemsize) for x in stages)
        return most / sum(4 * weight.numel() for weight in policy.module.parameters())
