"""An unsharded copy of a sharded model, for sampling or for export."""

from dataclasses import dataclass

import torch

from burnish.distributed.sampler_parallel import PieceSelector
from burnish.model.device import release_memory
from burnish.model.network import Network
from burnish.types import NamedWeights


@dataclass(frozen=True)
class InferenceCopy:
    """A model whose parameters are empty except while it samples or is exported."""

    network: Network
    piece_of: PieceSelector = lambda name, whole: whole
    """Selects this rank's shard of a weight, if the sampler is tensor-parallel."""

    def fill(self, weights: NamedWeights, device: torch.device | None) -> None:
        """Gather the weights. All ranks must call this, and one with no `device` keeps none."""
        own = dict(self.network.module.named_parameters())
        for name, whole in weights:
            if device:
                own[name].data = self.piece_of(name, whole).to(device)

    def empty(self, device: torch.device) -> None:
        """Free the weights."""
        for weight in self.network.module.parameters():
            weight.data = torch.empty(0, device=device)
        release_memory(device)
