"""The Megatron-Core training backend.

Megatron is slow to import, so only the learner's ranks import it. The driver can then reject an
unsupported config without that wait.
"""

import logging
import warnings

from transformers import PreTrainedModel

from burnish.backends.megatron import support
from burnish.distributed.parallel_dims import ParallelDims
from burnish.errors import UserError
from burnish.learner.backend import Backend, ParameterCounts, ResidentMemory
from burnish.learner.forward_backward import ForwardBackward
from burnish.learner.optimizer import Optimizer
from burnish.learner.sharded_model import ModelPlacement
from burnish.memory.accounting import STATES_PER_PARAMETER
from burnish.model.network import Network

_IGNORED_WARNINGS = "(?s).*(not installed|deprecated|experimental)"


class MegatronBackend(Backend):
    """Trains with Megatron-Core's model, schedules and optimizer: `train.backend=megatron`."""

    def check_supported(self, policy: PreTrainedModel, teacher: PreTrainedModel | None) -> None:
        support.check_supported(self.config, policy, teacher)
        if not self.recomputes and self.config.train.activation_checkpointing is True:
            raise UserError(
                "train.activation_checkpointing=true would do nothing: `train.backend_options` "
                "already sets what is recomputed. Remove one of the two settings."
            )

    @property
    def recomputes(self) -> bool:
        options = self.config.train.backend_options
        granularity, method = (options.get(f"recompute_{x}") for x in ("granularity", "method"))
        return granularity is None or (granularity == "full" and method != "block")

    def create_placement(self, neighbors: int, dims: ParallelDims) -> ModelPlacement:
        support.require_gpu(dims.device)
        # Every rank would repeat these warnings. One log line at start-up says which layers are in
        # use.
        warnings.filterwarnings("ignore", _IGNORED_WARNINGS, module="megatron")
        logging.getLogger("megatron").setLevel(logging.ERROR)
        from burnish.backends.megatron.sharded_model import MegatronPlacement

        return MegatronPlacement(self.config, neighbors, dims)

    def prepare_trainable(
        self, placement: ModelPlacement, network: Network
    ) -> tuple[ForwardBackward, Optimizer]:
        from burnish.backends.megatron.sharded_model import MegatronPlacement

        assert isinstance(placement, MegatronPlacement)
        return placement.prepare_trainable(network)

    def resident(
        self, placement: ModelPlacement, policy: Network, counts: ParameterCounts
    ) -> ResidentMemory:
        """Estimate the memory that stays on a rank's device.

        A rank holds its whole piece of the weights and gradients. Only the master weights and the
        optimizer state are sharded over data-parallel ranks.
        """
        from burnish.backends.megatron.sharded_model import MegatronPlacement

        assert isinstance(placement, MegatronPlacement)
        fraction, width = placement.local_fraction(policy.module), policy.dtype.itemsize / 4
        train, offload = self.config.train, self.config.parallel.offload
        states = (width < 1) + STATES_PER_PARAMETER[train.optimizer] * (offload == "none")
        sharded = states * (
            1 / placement.shards if placement.uses_distributed_optimizer else fraction
        )
        values = (
            counts.trained * (fraction * (width + 1) + sharded) + counts.frozen * fraction * width
        )
        weights = sum(weight.numel() for weight in policy.module.parameters())
        head = next(policy.module.get_input_embeddings().parameters()).numel()
        # The output head is cast to float32 for scoring.
        cast = 2 * head / self.config.parallel.tensor / weights * (width < 1)
        return ResidentMemory(0 if offload == "parameters" else values, values + cast)


BACKEND = MegatronBackend
