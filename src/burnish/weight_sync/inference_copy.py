"""An unsharded copy of a model, which holds weights only while it samples or is exported."""

from dataclasses import dataclass

import torch

from burnish.distributed.sampler_parallel import PieceOf
from burnish.model.device import release_memory
from burnish.model.network import Network
from burnish.types import NamedWeights


@dataclass(frozen=True)
class InferenceCopy:
    network: Network
    piece_of: PieceOf = lambda name, whole: whole
    """For a tensor-parallel sampler."""

    def fill(self, weights: NamedWeights, device: torch.device | None) -> None:
        """Every rank must call this. One that gives no `device` keeps nothing."""
        own = dict(self.network.module.named_parameters())
        for name, whole in weights:
            if device:
                own[name].data = self.piece_of(name, whole).to(device)

    def empty(self, device: torch.device) -> None:
        for weight in self.network.module.parameters():
            weight.data = torch.empty(0, device=device)
        release_memory(device)
