"""Tensor and expert parallelism for the built-in sampler.

The ranks decode in lockstep. Each gathers all the logits, so all sample the same tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.distributed import expert_parallel, tensor_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.placement import find_placements
from burnish.errors import UserError
from burnish.model.network import Network

PieceSelector = Callable[[str, Tensor], Tensor]
"""Maps a weight's name and full value to a copy of this rank's tensor- or expert-parallel slice."""


@dataclass(frozen=True)
class _TensorParallelNetwork(Network):
    @property
    def uses_prepacked_weights(self) -> bool:
        """Disable weight prepacking, because its fused layers would skip the all-reduce hooks."""
        return False


def sampler_layout(axis: ParallelAxis) -> ParallelConfig:
    """Return the sampler's layout: tensor and expert parallelism over the same ranks, `axis`."""
    return ParallelConfig(tensor=axis.size, expert=axis.size)


def parallelize(
    network: Network, axis: ParallelAxis, shaped: PreTrainedModel | None = None
) -> tuple[Network, PieceSelector]:
    """Make `network` tensor-parallel along `axis`.

    Returns the new network, and a function that takes this rank's slice of a full weight. The
    module is patched in place, but the caller must replace its weights with their slices. If the
    module's weights are empty, `shaped` must be a copy of the model with their full shapes.
    """
    module, shaped = network.module, shaped or network.module
    if not network.can_split_layers or network.head.weight is None:
        raise UserError(
            "`parallel.sampler_tensor` needs a model that runs with model.tier=shared and has a "
            "plain linear output layer. Set parallel.sampler_tensor=1 for this model."
        )
    placements = find_placements(shaped, sampler_layout(axis))
    named = {name: placements[weight] for name, weight in shaped.named_parameters()}
    head = tensor_parallel.connect(module, network.head, axis)
    expert_parallel.connect(module, axis, replicas=axis)
    kernels = replace(network.kernels, capture=None, compiled=False)

    def take_piece(name: str, full: Tensor) -> Tensor:
        return named[name].piece(full, axis).clone(memory_format=torch.contiguous_format)

    return _TensorParallelNetwork(module, head, True, network.dtype, kernels), take_piece
