"""Where a rank stands among the learner's.

Ranks count through tensor, context, expert, the rest of a copy's shards, copies and stages, in that
order. So the axes with the most traffic lie within a node.
"""

from dataclasses import dataclass
from datetime import timedelta
from functools import cache, cached_property

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from burnish.config.scale import ParallelConfig
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.pipeline_transfer import StageChannels, open_edges

_STAGE, _COPY, _SHARD, _EXPERT, _CONTEXT, _TENSOR = range(6)


def arrange(layout: ParallelConfig) -> Tensor:
    """The ranks' numbers, with a dimension for each axis."""
    shards = layout.shards or layout.data
    sizes = (layout.pipeline, layout.data // shards, shards // layout.expert, layout.expert)
    return torch.arange(layout.ranks).view(*sizes, layout.context, layout.tensor)


def data_rank_of(rank: int, layout: ParallelConfig) -> int:
    """Which of the `parallel.data` shares of an update a rank works on."""
    return rank // (layout.context * layout.tensor) % layout.data


def reporters(layout: ParallelConfig) -> list[int]:
    """For each of those shares, the rank that gives its scores and its loss."""
    return arrange(layout)[-1, ..., 0, 0].flatten().tolist()


@dataclass(frozen=True, eq=False)
class ParallelDims:
    layout: ParallelConfig
    device: torch.device
    world: ParallelAxis
    stages: ParallelAxis
    ends: ParallelAxis
    """The first and last stage."""
    copies: ParallelAxis
    """HSDP's."""
    shards: ParallelAxis
    """FSDP2's, for all weights but the experts'. It takes in `context` and `expert`."""
    expert_shards: ParallelAxis
    """FSDP2's for the experts. It takes in `context` and `tensor`."""
    expert: ParallelAxis
    context: ParallelAxis
    tensor: ParallelAxis
    edges: StageChannels

    @cached_property
    def sequence(self) -> ParallelAxis:
        """What divides the tokens between a layer's blocks, within `context`."""
        return self.tensor if self.layout.sequence else ParallelAxis()

    @property
    def first_of_stage(self) -> bool:
        return not (self.copies.index or self.shards.index or self.tensor.index)

    def sum_over_stage(self, x: Tensor) -> Tensor:
        return self.copies.sum(self.shards.sum(self.tensor.sum(x)))


def build_parallel_dims(
    layout: ParallelConfig, device: torch.device, timeout: timedelta
) -> ParallelDims:
    """All ranks call this."""
    ranks = arrange(layout)

    def along(*dims: int, among: Tensor = ranks) -> ParallelAxis:
        lines = among.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)).flatten(0, -2)
        return axis_of(lines, timeout)

    rings = ranks.flatten(1).T.tolist()
    return ParallelDims(
        layout,
        device,
        ParallelAxis(dist.group.WORLD, layout.ranks, dist.get_rank()),
        along(_STAGE),
        along(_STAGE, among=ranks[sorted({0, layout.pipeline - 1})]),
        along(_COPY),
        along(_SHARD, _EXPERT, _CONTEXT),
        along(_SHARD, _CONTEXT, _TENSOR),
        along(_EXPERT),
        along(_CONTEXT),
        along(_TENSOR),
        open_edges(rings, layout.virtual_stages > 1, device, timeout),
    )


def axis_of(lines: Tensor, timeout: timedelta) -> ParallelAxis:
    """All ranks call this, and each gets its own row of `lines`."""
    group, _ = dist.new_subgroups_by_enumeration(lines.tolist(), timeout)
    return ParallelAxis(group, group.size(), group.rank()) if group else ParallelAxis()


@cache
def mesh_of(device_type: str, *axes: ParallelAxis) -> DeviceMesh:
    """Of one axis, or of two that cross at this rank."""
    groups = [axis.group for axis in axes if axis.group]
    if len(groups) == 1:
        return DeviceMesh.from_group(groups[0], device_type)
    first, second = (torch.tensor(dist.get_process_group_ranks(group)) for group in groups)
    ranks = first[:, None] + second - dist.get_rank()
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("cut", "shard"))
