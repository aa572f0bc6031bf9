"""A whole copy of a sharded model, which holds weights only while it samples or is exported."""

from dataclasses import dataclass

import torch

from burnish.learner.stores import Store
from burnish.model.device import release_memory
from burnish.model.network import Network
from burnish.parallel.shards import whole
from burnish.types import NamedWeights


@dataclass(frozen=True)
class Twin:
    network: Network
    store: Store

    def fill(self, weights: NamedWeights, device: torch.device | None) -> None:
        """Every rank must call this. One that gives no `device` keeps nothing."""
        own = dict(self.network.module.named_parameters())
        for name, shard in weights:
            gathered = whole(shard)
            if device:
                own[name].data = gathered.to(device)

    def empty(self, device: torch.device) -> None:
        for weight in self.network.module.parameters():
            weight.data = torch.empty(0, device=device)
        release_memory(device)
