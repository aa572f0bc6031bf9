"""Data parallelism: wraps a model with FSDP2 (`fully_shard`), and balances work across ranks.

FSDP2 shards the weights across `dims.shards` and reduce-scatters their gradients. With HSDP,
`ShardedWeights.finish_gradients` then sums the gradients over the replicas, once per update.
"""

import warnings
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from transformers import PreTrainedModel

from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.parallel_dims import ParallelDims, get_device_mesh
from burnish.model import hf_layers, moe
from burnish.model.network import Network
from burnish.types import Trajectory


def apply_fsdp(network: Network, dims: ParallelDims) -> Any:
    """Shard the model in place with FSDP2. Returns the root module, which runs all forward passes.

    Each decoder layer is all-gathered only while it runs. The embeddings, the final norm and the
    head belong to the root, and stay gathered for a whole pass. In a run with images, the vision
    tower also belongs to the root, because the ranks run it for different numbers of images.
    """
    module, layout, device_type = network.module, dims.layout, dims.device.type
    # This warning is about changing a layer's output in place, which nothing here does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    offload = fsdp.OffloadPolicy()
    if layout.offload == "parameters":
        offload = fsdp.CPUOffloadPolicy(pin_memory=device_type != "cpu")

    def shard(unit: nn.Module, axis: ParallelAxis, dtype: torch.dtype | None) -> Any:
        # FSDP2 casts the weights, since autocast would keep all cast copies until backward.
        precision = fsdp.MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        mesh = get_device_mesh(device_type, axis)
        return fsdp.fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload)

    for experts in moe.expert_modules(module) if layout.tensor > 1 or layout.expert > 1 else ():
        shard(experts, dims.expert_shards, network.dtype)
    for unit in _find_float32_units(module, device_type) if network.dtype != torch.float32 else ():
        shard(unit, dims.shards, None)
    for layer in reversed(hf_layers.decoder_layers(module, not network.image_encoder)):
        if any(True for _ in layer.parameters()):
            shard(layer, dims.shards, network.dtype)
    root = shard(_FsdpRoot(module), dims.shards, None)
    # Experts that received no token must still take part in the reduce-scatter. In a pipeline,
    # this setting would also reduce the layers that have not run yet.
    if hasattr(root, "set_reduce_scatter_unused_params") and layout.pipeline == 1:
        root.set_reduce_scatter_unused_params(True)
    return root


def _find_float32_units(module: PreTrainedModel, device_type: str) -> list[nn.Module]:
    """Return the parts of the decoder layers whose weights FSDP2 must not cast."""
    units: list[nn.Module] = list(moe.routers(module))
    if device_type == "cpu":  # On a CPU, `layer_norm` rejects bfloat16 weights with float32 input.
        parts = (part for layer in hf_layers.decoder_layers(module) for part in layer.modules())
        units += [x for x in parts if isinstance(x, nn.LayerNorm) and x.elementwise_affine]
    return units


class _FsdpRoot(nn.Module):
    """The outermost FSDP2 unit. Its `forward` runs any function that uses the model.

    That function also runs the output head, so FSDP2 keeps the head's weights gathered during both
    the forward and the backward pass.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def balance_batches(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Balance items across ranks by cost (longest first, greedily). Returns each rank's indices."""
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for index in sorted(range(len(costs)), key=lambda n: -costs[n]):
        rank = loads.index(min(loads))
        assigned[rank].append(index)
        loads[rank] += costs[index]
    return [sorted(indices) for indices in assigned]


def balance_groups(units: Sequence[Sequence[Trajectory]], size: int, ranks: int) -> list[list[int]]:
    """Balance training examples across ranks. Returns each rank's indices into `units`.

    Each item of `units` holds the trajectories of one example. Up to `size` consecutive examples
    with the same prompt form a group. A group stays on one rank, so that its prompt is computed
    once. Groups are balanced by their number of tokens after packing.
    """
    runs = (list(run) for _, run in groupby(range(len(units)), lambda n: units[n][0].prompt_ids))
    groups = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
    costs = [_count_packed_tokens([t for n in group for t in units[n]]) for group in groups]
    assigned = balance_batches(costs, ranks)
    return [[n for group in indices for n in groups[group]] for indices in assigned]


def _count_packed_tokens(trajectories: Sequence[Trajectory]) -> int:
    prompts = {trajectory.prompt_ids for trajectory in trajectories}
    return sum(map(len, prompts)) + sum(len(t.response_ids) for t in trajectories)
