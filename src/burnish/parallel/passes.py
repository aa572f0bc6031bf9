"""How a network's passes are run: on its own, or in step with other ranks under FSDP2."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from burnish.model import adapter, values
from burnish.model.network import Network
from burnish.model.tree import build_tree
from burnish.types import Distribution, Scores

Work = Callable[[Network], Scores]


class Passes:
    """Of a network that is whole."""

    ranks = 1
    """Gradients are averaged over so many."""
    may_repeat = True
    """Whether a pass that failed can be run again."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def agree(self, sequences: Sequence[int]) -> list[int]:
        """From how many this rank has for each pass, to the most that any rank has."""
        return list(sequences)

    def run(self, work: Work, last: bool) -> Scores:
        return work(self.network)

    def norm_of_all(self, norm: Tensor) -> Tensor:
        """From the norm of this rank's shards."""
        return norm


class _Root(nn.Module):
    """Its forward pass takes in the head, so that FSDP holds the head's weights for both ways."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Scores]) -> Scores:
        return work()


class ShardedPasses(Passes):
    """Each decoder layer is gathered for as long as it runs, and the rest for a whole pass."""

    may_repeat = False

    def __init__(self, network: Network, mesh: DeviceMesh, offload: bool) -> None:
        """This shards the network's module in place."""
        super().__init__(replace(network, runs_on=network.device))
        self.ranks, self._mesh = mesh.size(), mesh
        policy = CPUOffloadPolicy(mesh.device_type != "cpu") if offload else OffloadPolicy()
        # Left to autocast, every layer's cast weights would be kept for the backward pass.
        precision = MixedPrecisionPolicy(network.dtype, torch.float32, cast_forward_inputs=False)
        for layer in reversed(adapter.decoder_layers(network.module)):
            fully_shard(layer, mesh=mesh, mp_policy=precision, offload_policy=policy)
        self._root = fully_shard(_Root(network.module), mesh=mesh, offload_policy=policy)
        if hasattr(self._root, "set_reduce_scatter_unused_params"):  # experts that got no token
            self._root.set_reduce_scatter_unused_params(True)
        self.network = self._with_current_head()  # which lets go of the unsharded one

    def warm_up(self) -> None:
        """FSDP settles its storage, and what is trained, in its first pass."""

        def work(network: Network) -> Scores:
            with network.computing():
                features = network.features(build_tree([(1,)]))
                return network.head.score(features, network.ids([1]), Distribution())

        with torch.no_grad():
            self.run(work, last=True)

    def agree(self, sequences: Sequence[int]) -> list[int]:
        everyone: list[Sequence[int]] = [[]] * self.ranks
        dist.all_gather_object(everyone, sequences)
        return [max(counts) for counts in zip_longest(*everyone, fillvalue=0)]

    def run(self, work: Work, last: bool) -> Scores:
        self._root.set_requires_all_reduce(last)  # among HSDP's replicas, once for an update
        scores = self._root(lambda: work(self._with_current_head()))  # type: ignore[operator]
        if last and not torch.is_grad_enabled():
            self._root.reshard()
        return scores

    def norm_of_all(self, norm: Tensor) -> Tensor:
        squares = norm.square()
        dist.all_reduce(squares, group=self._mesh.get_group("shard"))
        return squares.sqrt()

    def _with_current_head(self) -> Network:
        network = self.network
        if network.head.weight is None:
            return network
        layer = values.head_layer(network)
        return replace(network, head=replace(network.head, weight=layer.weight, bias=layer.bias))
