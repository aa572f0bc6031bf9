"""`burnish plan`: estimate each rank's memory, and suggest a parallel layout that fits."""

from collections.abc import Iterator

import torch

from burnish.config.scale import ParallelConfig
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.memory.layout_search import suggest_layout
from burnish.memory.planner import (
    DeviceSpec,
    MemoryEstimate,
    MemoryModel,
    build_memory_model,
    detect_device,
)
from burnish.model.device import choose_device


def plan(
    config: Config, devices: int | None, gigabytes: float | None, per_node: int
) -> Iterator[str]:
    """Yield the output of `burnish plan`.

    `gigabytes` is the memory of one GPU. If it is None, this machine's devices are used.

    Raises `UserError` if the parallel layout does not fit, or its KV cache is impractically small.
    """
    if gigabytes is None:
        has_gpus = choose_device(config.run.device).type == "cuda"
        count = devices or (torch.cuda.device_count() if has_gpus else config.devices)
        device = detect_device(config, count)
    elif 0 < gigabytes < 1e6:
        count, device = devices or config.devices, DeviceSpec("cuda", gigabytes * 1e9)
    else:
        raise UserError("--memory must be the memory of one GPU in GB, such as 80.")
    estimate = build_memory_model(config, device)
    model = estimate.model
    model.layouts.validate_layout(config.parallel)
    if estimate.teacher:
        estimate.teacher.layouts.validate_for_teacher(config.parallel)
    nouns = ("process", "processes") if device.kind == "cpu" else ("GPU", "GPUs")
    each = " each" if count > 1 else ""
    hardware = f"{count} {nouns[count > 1]} with {device.memory / 1e9:.1f} GB{each}"
    yield f"{model.name}, {model.parameters / 1e9:.3g} billion parameters, on {hardware}.\n"

    best = suggest_layout(estimate, count, per_node)
    shown = best if best and config.parallel == ParallelConfig() else estimate
    yield from _describe(shown)
    if best:
        advice = f"Suggested: {best.config.parallel.describe(over=config.parallel)}"
    else:
        advice = _advise_without_layout(estimate)
    if (needed := shown.config.devices) > count:
        raise UserError(f"This layout needs {needed} devices, and there are {count}. {advice}")
    if shown.fit_error:
        raise UserError(f"This layout does not fit: {shown.fit_error}. {advice}")
    if problem := shown.small_cache_problem:
        helps = best and not best.small_cache_problem
        raise UserError(f"{problem} {advice}" if helps else problem)
    yield f"\nIt fits. {advice}" if best else "\nIt fits."


def _advise_without_layout(estimate: MemoryModel) -> str:
    """Say what to change if no layout fits."""
    model = estimate.model
    if estimate.has_builtin_sampler and not estimate.config.model.quantize:
        ranks = model.layouts.max_sampler_ranks()
        if (weights := 2 * model.parameters / ranks) > estimate.device.memory:
            return (
                "No layout fits, and more devices would not help: `parallel.sampler_tensor` can be "
                f"at most {ranks} for this model, so the built-in sampler needs over "
                f"{weights / 1e9:.0f} GB on a device. Use vLLM or SGLang, unless they are refused "
                "for this model. SFT and DPO need no sampler."
            )
    return "No layout fits. Use more devices, LoRA, vLLM or SGLang, or shorter sequences."


def _describe(estimate: MemoryModel) -> Iterator[str]:
    """Yield the layout, the micro-batch size, and a table with a row per pipeline stage."""
    config, (tokens, recomputed) = estimate.config, estimate.micro_batch
    yield config.parallel.describe()
    note = ", with activations recomputed" if recomputed else ""
    yield f"Sequences of {estimate.max_seq_len} tokens, in micro-batches of {tokens}{note}.\n"
    titles = [name.capitalize() for name in MemoryEstimate._fields]
    yield "  ".join(["GB on a rank", *titles])
    for number, stage in enumerate(estimate.stages()):
        cells = (f"{size / 1e9:{len(x)}.1f}" for x, size in zip(titles, stage, strict=True))
        label = f"of stage {number}" if config.parallel.pipeline > 1 else ""
        yield "  ".join([f"{label:12}", *cells])
    if estimate.has_builtin_sampler:
        cached, running = estimate.cache_tokens, estimate.running_sequences
        yield (
            f"\nA sampler's KV cache holds {cached:,} tokens. At the length limit, it can sample "
            f"{running} sequence{'s' * (running != 1)} at once."
        )
    if config.started_samplers:
        size = estimate.dedicated_sampler_bytes() / 1e9
        yield f"\nEach device of a sampler needs at least {size:.1f} GB."
    if config.converts_weights:
        size = estimate.export_bytes / 1e9
        yield f"\nTo write the final model, the first rank needs {size:.1f} GB of host memory."
