"""Megatron-Core as the learner. Only the ranks import it, so refusals come without that wait."""

import logging
import warnings

from transformers import PreTrainedModel

from burnish.backends.megatron import support
from burnish.distributed.parallel_dims import ParallelDims
from burnish.errors import UserError
from burnish.learner.backend import Backend, ParameterCounts, ResidentMemory
from burnish.learner.forward_backward import ForwardBackward
from burnish.learner.optimizer import STATES_PER_PARAMETER, Optimizer
from burnish.learner.sharded_model import ModelPlacement
from burnish.model.network import Network

_NOISE = "(?s).*(not installed|deprecated|experimental)"


class MegatronBackend(Backend):
    def admit(self, policy: PreTrainedModel, teacher: PreTrainedModel | None) -> None:
        support.admit(self.config, policy, teacher)
        if not self.recomputes and self.config.train.activation_checkpointing is True:
            raise UserError(
                "train.activation_checkpointing=true would do nothing: `train.backend_options` "
                "say what is recomputed."
            )

    @property
    def recomputes(self) -> bool:
        options = self.config.train.backend_options
        granularity, method = (options.get(f"recompute_{x}") for x in ("granularity", "method"))
        return granularity is None or (granularity == "full" and method != "block")

    def hold(self, neighbours: int, grid: ParallelDims) -> ModelPlacement:
        support.require_gpu(grid.device)
        # Every rank would repeat these. One line at start-up says which layers are in use.
        warnings.filterwarnings("ignore", _NOISE, module="megatron")
        logging.getLogger("megatron").setLevel(logging.ERROR)
        from burnish.backends.megatron.sharded_model import MegatronPlacement

        return MegatronPlacement(self.config, neighbours, grid)

    def settle(
        self, holding: ModelPlacement, network: Network
    ) -> tuple[ForwardBackward, Optimizer]:
        from burnish.backends.megatron.sharded_model import MegatronPlacement

        assert isinstance(holding, MegatronPlacement)
        return holding.settle_trained(network)

    def resident(
        self, holding: ModelPlacement, policy: Network, census: ParameterCounts
    ) -> ResidentMemory:
        """A rank has its piece of the weights and gradients whole. Only the rest is sharded."""
        from burnish.backends.megatron.sharded_model import MegatronPlacement

        assert isinstance(holding, MegatronPlacement)
        piece, width = holding.share_of(policy.module), policy.dtype.itemsize / 4
        train, offload = self.config.train, self.config.parallel.offload
        states = (width < 1) + STATES_PER_PARAMETER[train.optimizer] * (offload == "none")
        sharded = states * (1 / holding.shards if holding.distributes else piece)
        values = census.trained * (piece * (width + 1) + sharded) + census.frozen * piece * width
        weights = sum(weight.numel() for weight in policy.module.parameters())
        head = next(policy.module.get_input_embeddings().parameters()).numel()
        cast = 2 * head / self.config.parallel.tensor / weights * (width < 1)  # scored in float32
        return ResidentMemory(0 if offload == "parameters" else values, values + cast)


BACKEND = MegatronBackend
