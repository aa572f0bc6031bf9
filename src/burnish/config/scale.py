"""The `parallel`, `placement` and `engine` sections, which say where a run's work is done.

None of them changes what the run computes.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from burnish.config.fields import (
    Count,
    JsonOptions,
    NonNegativeInt,
    OneOrMany,
    Seconds,
    Section,
    Text,
)


def _check_ray_address(value: str) -> str:
    if value != "auto" and not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", value):
        raise ValueError("should be `auto`, or the HOST:PORT that `ray start --head` printed")
    return value


def _check_server_url(value: str) -> str:
    if not re.fullmatch(r"https?://[^/@\s]+(/\S*)?", value):
        raise ValueError(
            "should be a server's address, such as http://127.0.0.1:8000, with no password in it. "
            "The kind of engine is `rollout.engine`"
        )
    return value.rstrip("/").removesuffix("/v1")


class ParallelConfig(Section):
    """The `parallel` section: how the learner and the built-in sampler are split over devices."""

    data: Count = 1
    """The data-parallel (FSDP) size. The ranks split an update's groups, and shard the weights,
    gradients and optimizer state. The learner has data x tensor x pipeline x context processes,
    each with one device."""
    shards: Count | None = None
    """How many data-parallel ranks shard one copy of the weights. A value below `parallel.data`
    gives hybrid sharding (HSDP). When null, all the ranks shard one copy."""
    offload: Literal["none", "optimizer", "parameters"] = "none"
    """CPU offloading. `optimizer` keeps the optimizer state in host memory between updates.
    `parameters` also offloads the weights and gradients, and runs the optimizer on the CPU."""
    bucket_mb: Count = 256
    """The bucket size for syncing weights to the samplers, in MiB."""
    tensor: Count = 1
    """The tensor-parallel size: ranks that shard each layer's matrices, and the vocabulary."""
    sequence: bool = False
    """Sequence parallelism: between the attention and MLP blocks, the tensor-parallel ranks also
    split the tokens. It saves activation memory."""
    pipeline: Count = 1
    """The pipeline-parallel size: stages that split the layers."""
    virtual_stages: Count = 1
    """The number of virtual stages (chunks of consecutive layers) on each pipeline stage. Above 1,
    the schedule is interleaved."""
    context: Count = 1
    """The context-parallel size: ranks that split the tokens of each micro-batch."""
    expert: Count = 1
    """The expert-parallel size: how many of the data-parallel ranks split each layer's experts."""
    sampler_tensor: Count = 1
    """The built-in sampler's tensor-parallel size, for a model too large for one device."""

    @property
    def ranks(self) -> int:
        """The learner's world size."""
        return self.data * self.tensor * self.pipeline * self.context

    @property
    def needs_packed_path(self) -> bool:
        """Whether tensor, pipeline or context parallelism is on. Each needs packed sequences."""
        return self.ranks > self.data

    @property
    def is_model_parallel(self) -> bool:
        """Whether tensor, pipeline, context or expert parallelism is on."""
        return self.needs_packed_path or self.expert > 1

    def describe(self, over: "ParallelConfig | None" = None) -> str:
        """Format this layout as `parallel.key=value` command-line arguments.

        A key is listed if it differs from its default, or from its value in the layout `over`.
        """
        keys = "data shards tensor sequence pipeline virtual_stages context expert sampler_tensor"
        default, overrides = ParallelConfig(), []
        for key in (*keys.split(), "offload"):
            value = getattr(self, key)
            if value != getattr(default, key) or value != getattr(over or default, key):
                overrides.append(f"parallel.{key}={'null' if value is None else value}".lower())
        return " ".join(overrides) or "parallel.data=1"


class PlacementConfig(Section):
    """The `placement` section: where worker processes run, and how their failures are handled."""

    ray: Annotated[str, AfterValidator(_check_ray_address)] | None = None
    """A running Ray cluster to attach to: `auto` or HOST:PORT. When null, everything runs on this
    machine."""
    samplers: Count | None = None
    """The number of samplers with their own devices. When null, sampling is colocated on the
    learner's devices, except that a `rollout.max_lag` above 0 starts one separate sampler."""
    cpus: Count | None = None
    """The number of CPU cores for each learner rank and each sampler. When null, these workers
    split this machine's cores or, on Ray, request one core each."""
    wait: Seconds = 60.0
    """Seconds to wait at start-up for Ray to reserve the CPUs and GPUs."""
    timeout: Seconds = 600.0
    """Seconds after which a stuck worker counts as hung. It is also how long a lost node or server
    may take to come back, and how long an engine may take to start."""
    max_restarts: NonNegativeInt = 3
    """How many times the learner is restarted, and each sampler replaced, before the run fails."""


class EngineConfig(Section):
    """The `engine` section: the vLLM or SGLang servers that generate rollouts."""

    urls: Annotated[tuple[Annotated[str, AfterValidator(_check_server_url)], ...], OneOrMany] = ()
    """Running vLLM or SGLang servers to attach to, one for each replica. When empty, Burnish starts
    and stops its own."""
    command: Annotated[tuple[Text, ...], OneOrMany] = ()
    """The command that starts a server, without its arguments, if the engine is installed in
    another environment. For example, `[/opt/vllm/bin/vllm, serve]`."""
    options: JsonOptions = Field(default={})
    """Command-line flags for the engine, such as `{max-num-seqs: 512, enforce-eager: true}`."""
    gpus: Count = 1
    """The tensor-parallel size of each server."""
    transfer: Literal["auto", "storage", "direct"] = "auto"
    """How weights are synced to a server: through files in the run folder (`storage`), or from GPU
    to GPU (`direct`). `auto` is `direct` if Burnish starts the servers from its own Python
    environment. It is always `storage` with LoRA, and for SGLang on the learner's GPUs."""
    concurrency: Count = 256
    """The maximum number of responses requested from one server at once."""
    retries: NonNegativeInt = 3
    """How many times a failed request is retried before its server counts as dead."""
    api_key_env: Text | None = None
    """The environment variable that holds the API key for the servers at `engine.urls`."""


def normalize_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """Normalize the flag names in `engine.options`: `--max_num_seqs` becomes `max-num-seqs`."""
    return {name.lstrip("-").replace("_", "-"): value for name, value in options.items()}
