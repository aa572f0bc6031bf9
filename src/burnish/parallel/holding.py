"""How a process holds its models: whole, or as one rank's shards."""

import copy
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from burnish.config.schema import ModelConfig
from burnish.errors import BurnishError
from burnish.model import adapter, files, values
from burnish.model.chat import ChatFormat
from burnish.model.network import Network
from burnish.parallel.loading import Kept, keeping_shards
from burnish.parallel.passes import Passes, ShardedPasses
from burnish.parallel.shards import local

T = TypeVar("T")


class Holding:
    """Whole."""

    shards = 1

    def __init__(self, device: torch.device, neighbours: int = 1) -> None:
        """`neighbours` is how many processes with models are on this machine, this one too."""
        self.device = device
        self.neighbours = neighbours

    def load(self, settings: ModelConfig) -> PreTrainedModel:
        return files.load_module(settings, self.device)

    def fingerprint(self, module: PreTrainedModel, chat: ChatFormat) -> str:
        return files.fingerprint(module, chat)

    def probing(self, module: PreTrainedModel) -> AbstractContextManager[object]:
        """The context for the checks at start-up."""
        return nullcontext()

    def copy(self, network: Network) -> Network:
        return copy.deepcopy(network)

    def critic_of(self, policy: Network) -> Network:
        return values.critic_of(policy)

    def settle(self, network: Network) -> Passes:
        """Make it ready to run. It cannot be copied after this."""
        return Passes(network)

    def reload(self, module: PreTrainedModel, folder: Path) -> None:
        """Overwrite a settled module from the files of a whole one."""
        files.reload_weights(module, folder)


class ShardHolding(Holding):
    """Until a module is settled, its weights are stand-ins: see `loading.py`."""

    def __init__(
        self, device: torch.device, neighbours: int, mesh: DeviceMesh, offload: bool
    ) -> None:
        super().__init__(device, neighbours)
        self.shards = mesh.size(mesh.ndim - 1)
        self._mesh, self._offload = mesh, offload
        self._kept: dict[Tensor, Kept] = {}
        self._unsettled: dict[PreTrainedModel, PreTrainedModel] = {}

    def load(self, settings: ModelConfig) -> PreTrainedModel:
        with keeping_shards(self._mesh, self.device) as kept:
            module = super().load(settings)
        self._kept |= kept
        return module

    def fingerprint(self, module: PreTrainedModel, chat: ChatFormat) -> str:
        return files.fingerprint(module, chat, lambda weight: self._kept[weight].spread)

    def probing(self, module: PreTrainedModel) -> AbstractContextManager[object]:
        """A pass through all layers would make copies of them all, cast or rearranged."""
        return adapter.first_layers_only(module)

    def copy(self, network: Network) -> Network:
        memo = {}
        for weight in network.module.parameters():
            memo[id(weight)] = other = nn.Parameter(weight.data, weight.requires_grad)
            if weight in self._kept:
                self._kept[other] = self._kept[weight]
        return copy.deepcopy(network, memo)

    def critic_of(self, policy: Network) -> Network:
        return values.with_value_head(self.copy(policy), bias=True)

    def settle(self, network: Network) -> Passes:
        tiers = [False] * self._mesh.size()
        dist.all_gather_object(tiers, network.shared)
        if len(set(tiers)) > 1:
            raise BurnishError("The ranks differ on the parity check. Set model.tier=plain.")
        module = network.module
        self._unsettled[module] = hollow(module, module)
        kept = {n: self._kept.pop(p) for n, p in module.named_parameters() if p in self._kept}
        passes = ShardedPasses(network, self._mesh, self._offload)
        for name, weight in module.named_parameters():
            if name in kept:  # the others are an adapter's or a value head's, and were whole
                local(weight).copy_(kept.pop(name).shard)
        passes.warm_up()
        return passes

    def reload(self, module: PreTrainedModel, folder: Path) -> None:
        with keeping_shards(self._mesh, torch.device("cpu")) as kept:
            saved = dict(files.load_like(self._unsettled[module], folder).named_parameters())
        for name, weight in module.named_parameters():
            local(weight).copy_(kept[saved[name]].shard)


def hollow(holder: T, module: nn.Module) -> T:
    """A copy of what holds `module`, in which its parameters are empty."""
    memo = {id(p): nn.Parameter(p.new_empty(0), p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(holder, memo)
