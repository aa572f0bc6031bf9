"""`burnish plan`: the memory of each rank, and a layout that fits."""

from collections.abc import Iterator

import torch

from burnish.config.scale import ParallelConfig
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.memory.estimate import DeviceSpec, MemoryEstimate, MemoryModel
from burnish.memory.planner import device_here, estimate_for, suggest
from burnish.model.device import choose_device


def plan(
    config: Config, devices: int | None, gigabytes: float | None, per_node: int
) -> Iterator[str]:
    """With `gigabytes`, the devices are GPUs of that size. Without, they are this machine's."""
    count = devices or _count(config, gigabytes)
    estimate = estimate_for(config, _device(config, count, gigabytes))
    model, device, chosen = estimate.model, estimate.device, config.parallel != ParallelConfig()
    model.layouts.refuse_if_impossible(config.parallel)
    if estimate.teacher:
        estimate.teacher.layouts.refuse_for_teacher(config.parallel)
    what = ("process", "processes") if device.kind == "cpu" else ("GPU", "GPUs")
    room = f"{count} {what[count > 1]} with {device.memory / 1e9:.1f} GB{' each' * (count > 1)}"
    yield f"{model.name}, {model.parameters / 1e9:.3g} billion parameters, on {room}.\n"

    best = suggest(estimate, count, per_node)
    shown = estimate if chosen or not best else best
    yield from _describe(shown)
    advice = (
        f"Suggested: {best.config.parallel.describe(over=config.parallel)}"
        if best
        else "No layout fits on these. Use more devices, LoRA, an engine, or shorter sequences."
    )
    if (needed := shown.config.devices) > count:
        raise UserError(f"This layout needs {needed} devices, and there are {count}. {advice}")
    if shown.obstacle:
        raise UserError(f"This layout does not fit: {shown.obstacle}. {advice}")
    yield f"\nIt fits. {advice}"


def _count(config: Config, gigabytes: float | None) -> int:
    here = gigabytes is None and choose_device(config.run.device).type == "cuda"
    return torch.cuda.device_count() if here else config.devices


def _device(config: Config, count: int, gigabytes: float | None) -> DeviceSpec:
    if gigabytes is not None:
        if not 0 < gigabytes < 1e6:
            raise UserError("--memory should be the gigabytes of one GPU, such as 80.")
        return DeviceSpec("cuda", gigabytes * 1e9)
    return device_here(config, count)


def _describe(estimate: MemoryModel) -> Iterator[str]:
    config, (tokens, recomputed) = estimate.config, estimate.micro_batch
    yield config.parallel.describe()
    yield (
        f"Sequences of {estimate.longest} tokens, in micro-batches of {tokens}"
        f"{', with activations recomputed' * recomputed}.\n"
    )
    titles = [name.capitalize() for name in MemoryEstimate._fields]
    yield "  ".join(["GB on a rank", *titles])
    for number, stage in enumerate(estimate.stages()):
        cells = (f"{size / 1e9:{len(x)}.1f}" for x, size in zip(titles, stage, strict=True))
        label = f"of stage {number}" if config.parallel.pipeline > 1 else ""
        yield "  ".join([f"{label:12}", *cells])
    if config.started_samplers:
        yield f"\nEach device of a sampler needs at least {estimate.lone_sampler() / 1e9:.1f} GB."
    if config.sharded:
        size = 4 * estimate.model.parameters / 1e9
        yield f"\nTo write the final model, the first rank needs {size:.1f} GB of host memory."
