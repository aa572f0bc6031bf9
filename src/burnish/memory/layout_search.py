"""For `burnish plan`: finds the simplest parallel layout that fits in memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from burnish.config.rules import find_quantization_conflicts
from burnish.config.scale import ParallelConfig
from burnish.distributed.layouts import divisors
from burnish.memory.planner import MemoryModel

_OFFLOADS = get_args(ParallelConfig.model_fields["offload"].annotation)


def suggest_layout(estimate: MemoryModel, devices: int, per_node: int) -> MemoryModel | None:
    """Return the memory model of the simplest layout that fits on all `devices`, if any does.

    It prefers, in order: a KV cache of a practical size, less offloading, no idle data-parallel
    ranks, and less model parallelism. It does not predict which layout is the fastest.
    """
    prompts = estimate.config.rollout.prompts_per_step

    def preference(layout: ParallelConfig) -> tuple[int, ...]:
        idle, model_parallel = layout.data > prompts, layout.ranks // layout.data
        first = (_OFFLOADS.index(layout.offload), idle, model_parallel, layout.sampler_tensor)
        return *first, layout.pipeline, layout.context, -layout.expert

    layouts = sorted(_candidate_layouts(estimate, devices, per_node), key=preference)
    configs = (estimate.config.model_copy(update={"parallel": layout}) for layout in layouts)
    configs = (config for config in configs if not any(find_quantization_conflicts(config)))
    candidates = (replace(estimate, config=config) for config in configs)
    simplest = next((x for x in candidates if not x.fit_error), None)
    if simplest and simplest.small_cache_problem:
        good = (x for x in candidates if not x.small_cache_problem and not x.fit_error)
        return next(good, simplest)
    return simplest


def _candidate_layouts(
    estimate: MemoryModel, devices: int, per_node: int
) -> Iterator[ParallelConfig]:
    """Yield the valid layouts. The axes that communicate in every layer stay within a node."""
    config, teacher = estimate.config, estimate.teacher
    offloads = _OFFLOADS[:1] if estimate.device.kind == "cpu" else _OFFLOADS
    for sampler_tensor in divisors(min(per_node, devices)) if estimate.has_builtin_sampler else [1]:
        per_sampler = sampler_tensor * config.engine.gpus
        ranks = devices - config.started_samplers * per_sampler
        if ranks < 1 or (not config.separate_samplers and ranks % per_sampler):
            continue
        wanted = ParallelConfig(data=ranks, sequence=True, sampler_tensor=sampler_tensor)
        for layout in estimate.model.layouts.alternatives(wanted):
            within_node = layout.tensor * layout.context <= per_node and layout.expert <= per_node
            suits_tier = not (estimate.model.is_plain_tier and layout.needs_packed_path)
            suits_teacher = not (teacher and teacher.layouts.find_error(layout))
            suits_sampler = layout.sampler_tensor == sampler_tensor
            if within_node and suits_tier and suits_teacher and suits_sampler:
                yield from (layout.model_copy(update={"offload": x}) for x in offloads)
