"""Arranges the learner's ranks into parallel dimensions, with a process group for each.

From the fastest-changing to the slowest, rank numbers run through: tensor, context, expert, the
remaining FSDP shards, HSDP replicas, and pipeline stages. So the axes with the most traffic stay
within a node.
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
from burnish.distributed.pipeline_transfer import StageChannels, open_stage_channels

_STAGE, _REPLICA, _SHARD, _EXPERT, _CONTEXT, _TENSOR = range(6)


def _arrange_ranks(layout: ParallelConfig) -> Tensor:
    """Return all rank numbers, shaped [stage, replica, shard, expert, context, tensor]."""
    shards = layout.shards or layout.data
    sizes = (layout.pipeline, layout.data // shards, shards // layout.expert, layout.expert)
    return torch.arange(layout.ranks).view(*sizes, layout.context, layout.tensor)


def data_rank_of(rank: int, layout: ParallelConfig) -> int:
    """Return the data-parallel index of the global `rank`, which selects its share of a batch."""
    return rank // (layout.context * layout.tensor) % layout.data


def reporting_ranks(layout: ParallelConfig) -> list[int]:
    """Return the ranks that report scores to the driver: one for each data-parallel index.

    They are all in the last pipeline stage.
    """
    return _arrange_ranks(layout)[-1, ..., 0, 0].flatten().tolist()


@dataclass(frozen=True, eq=False)
class ParallelDims:
    """This rank's process group along each parallel dimension."""

    layout: ParallelConfig
    device: torch.device
    world: ParallelAxis
    stages: ParallelAxis
    """The pipeline stages."""
    ends: ParallelAxis
    """The group of the first and the last pipeline stage, which share tied embeddings."""
    replicas: ParallelAxis
    """The HSDP replicas."""
    shards: ParallelAxis
    """The FSDP2 group for non-expert weights. It includes the `context` and `expert` axes."""
    expert_shards: ParallelAxis
    """The FSDP2 group for expert weights. It includes the `context` and `tensor` axes."""
    expert: ParallelAxis
    context: ParallelAxis
    tensor: ParallelAxis
    channels: StageChannels
    """The point-to-point channels to the neighboring pipeline stages."""

    @cached_property
    def sequence(self) -> ParallelAxis:
        """The sequence-parallel axis: `tensor` if `parallel.sequence` is on, or else of size 1."""
        return self.tensor if self.layout.sequence else ParallelAxis()

    @property
    def is_first_in_stage(self) -> bool:
        """Whether this is the first rank of its pipeline stage."""
        return not (self.replicas.index or self.shards.index or self.tensor.index)

    def sum_over_stage(self, x: Tensor) -> Tensor:
        """Sum `x` over all ranks of this pipeline stage."""
        return self.replicas.sum(self.shards.sum(self.tensor.sum(x)))


def build_parallel_dims(
    layout: ParallelConfig, device: torch.device, timeout: timedelta
) -> ParallelDims:
    """Create the process groups for `layout`. All ranks must call this."""
    ranks = _arrange_ranks(layout)

    def along(*dims: int, among: Tensor = ranks) -> ParallelAxis:
        grouped = among.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
        return build_axis(grouped.flatten(0, -2), timeout)

    stages = along(_STAGE)
    return ParallelDims(
        layout,
        device,
        ParallelAxis(dist.group.WORLD, layout.ranks, dist.get_rank()),
        stages,
        along(_STAGE, among=ranks[sorted({0, layout.pipeline - 1})]),
        along(_REPLICA),
        along(_SHARD, _EXPERT, _CONTEXT),
        along(_SHARD, _CONTEXT, _TENSOR),
        along(_EXPERT),
        along(_CONTEXT),
        along(_TENSOR),
        open_stage_channels(stages, layout.virtual_stages > 1, device),
    )


def build_axis(rank_groups: Tensor, timeout: timedelta) -> ParallelAxis:
    """Create a process group for each row of `rank_groups`, and return this rank's axis.

    All ranks must call this. A rank that is in no row gets an axis of size 1.
    """
    return ParallelAxis.of(dist.new_subgroups_by_enumeration(rank_groups.tolist(), timeout)[0])


@cache
def get_device_mesh(device_type: str, *axes: ParallelAxis) -> DeviceMesh:
    """Return the 1D or 2D `DeviceMesh` that this rank's process groups along `axes` span."""
    groups = [axis.group for axis in axes if axis.group]
    if len(groups) == 1:
        return DeviceMesh.from_group(groups[0], device_type)
    first, second = (torch.tensor(dist.get_process_group_ranks(group)) for group in groups)
    ranks = first[:, None] + second - dist.get_rank()
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("split", "shard"))
