"""Choosing a layout: the plainest that fits. This says nothing of which is the fastest."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from burnish.config.scale import ParallelConfig
from burnish.config.schema import DEFAULT_BACKEND, Config
from burnish.distributed.layouts import divisors
from burnish.errors import UserError
from burnish.memory.estimate import DeviceSpec, MemoryModel
from burnish.memory.model_shape import ModelShape
from burnish.model.device import available_memory, choose_device

_OFFLOADS = get_args(ParallelConfig.model_fields["offload"].annotation)


def estimate_for(config: Config, device: DeviceSpec) -> MemoryModel:
    if config.model.name is None:
        raise UserError("There is no model. Give one, as in model=Qwen/Qwen3-8B.")
    if config.train.backend != DEFAULT_BACKEND:
        raise UserError(f"`burnish plan` knows only the memory of train.backend={DEFAULT_BACKEND}.")
    teacher = ModelShape(config.teacher) if config.algorithm.teacher else None
    return MemoryModel(config, ModelShape(config.model), teacher, device)


def device_here(config: Config, count: int) -> DeviceSpec:
    """One of `count` on this machine."""
    device = choose_device(config.run.device)
    return DeviceSpec(
        device.type, available_memory(device) / (count if device.type == "cpu" else 1)
    )


def suggest(estimate: MemoryModel, devices: int, per_node: int) -> MemoryModel | None:
    """The same run on all the `devices`. Whatever talks in every layer stays within a node."""
    prompts = estimate.config.rollout.prompts_per_step

    def order(layout: ParallelConfig) -> tuple[int, ...]:
        idle, cuts = layout.data > prompts, layout.ranks // layout.data
        first = (_OFFLOADS.index(layout.offload), idle, cuts, layout.sampler_tensor)
        return *first, layout.pipeline, layout.context, -layout.expert

    for layout in sorted(_candidates(estimate, devices, per_node), key=order):
        other = replace(estimate, config=estimate.config.model_copy(update={"parallel": layout}))
        if not other.obstacle:
            return other
    return None


def _candidates(estimate: MemoryModel, devices: int, per_node: int) -> Iterator[ParallelConfig]:
    config, layouts = estimate.config, estimate.model.layouts
    taught, plain = estimate.teacher and estimate.teacher.layouts, config.model.tier == "plain"
    builtin = config.rollout.engine == "builtin" and not config.algorithm.offline
    for peers in divisors(min(per_node, devices)) if builtin else [1]:
        ranks = devices - config.started_samplers * peers * config.engine.gpus
        if ranks < 1 or (not config.separate_samplers and ranks % (peers * config.engine.gpus)):
            continue
        for layout in layouts.like(ParallelConfig(data=ranks, sequence=True, sampler_tensor=peers)):
            near = layout.tensor * layout.context <= per_node and layout.expert <= per_node
            suits = not (plain and layout.needs_shared_tier) and not (
                taught and taught.obstacle(layout)
            )
            if near and suits and layout.sampler_tensor == peers:
                offloads = _OFFLOADS[:1] if estimate.device.kind == "cpu" else _OFFLOADS
                yield from (layout.model_copy(update={"offload": x}) for x in offloads)
