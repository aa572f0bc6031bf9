"""A network for the built-in sampler whose weights are cut over several ranks.

The ranks decode in step. Each ends up with all the logits, and so draws the same tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.distributed import expert_parallel, tensor_parallel, vocab_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.placement import find_places
from burnish.errors import UserError
from burnish.model import hf_internals
from burnish.model.activation_cache import Recording
from burnish.model.head import LogProbHead
from burnish.model.network import Network

PieceOf = Callable[[str, Tensor], Tensor]
"""From a weight's name and whole value to this rank's piece, in memory of its own."""


@dataclass(frozen=True)
class _CutNetwork(Network):
    @contextmanager
    def decoding(self, recording: Recording | None = None) -> Iterator[LogProbHead]:
        """Fused or merged layers would leave out the hooks that add up the ranks' parts."""
        layers = hf_internals.linear_layers(self.module)
        with torch.no_grad(), self.computing(), hf_internals.with_cast_weights(layers, self.dtype):
            yield self.head.cast(self.dtype)


def layout_of(axis: ParallelAxis) -> ParallelConfig:
    """The same ranks share both the dense layers and the experts."""
    return ParallelConfig(tensor=axis.size, expert=axis.size)


def cut(
    network: Network, axis: ParallelAxis, shaped: PreTrainedModel | None = None
) -> tuple[Network, PieceOf]:
    """This changes its module, but not the weights. If those are empty, `shaped` has the shapes."""
    module, shaped = network.module, shaped or network.module
    if not network.shared or network.head.weight is None:
        raise UserError(
            "`parallel.sampler_tensor` needs the shared tier, and a plain output layer."
        )
    places = find_places(shaped, layout_of(axis))
    named = {name: places[weight] for name, weight in shaped.named_parameters()}
    tensor_parallel.connect(module, axis)
    expert_parallel.connect(module, axis, alike=axis)
    head = vocab_parallel.connect(module, network.head, axis)
    kernels = replace(network.kernels, capture=None, compiled=False)

    def piece_of(name: str, whole: Tensor) -> Tensor:
        return named[name].piece(whole, axis).clone(memory_format=torch.contiguous_format)

    return _CutNetwork(module, head, True, network.dtype, kernels), piece_of
