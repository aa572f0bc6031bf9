"""The sections that say where a run's work is done. None of them changes what it computes."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from burnish.config.entries import storable
from burnish.config.fields import Count, Int, Listed, Seconds, Section, Text


def _address(value: str) -> str:
    if value != "auto" and not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", value):
        raise ValueError("should be `auto`, or the HOST:PORT that `ray start --head` printed")
    return value


def _url(value: str) -> str:
    if not re.fullmatch(r"https?://[^/@\s]+(/\S*)?", value):
        raise ValueError(
            "should be a server's address, such as http://127.0.0.1:8000, with no password in it. "
            "The kind of engine is `rollout.engine`"
        )
    return value.rstrip("/").removesuffix("/v1")


class ParallelConfig(Section):
    data: Count = 1
    """Data-parallel ranks. They share out the groups of an update, and the weights, gradients and
    optimizer's state. The learner has data x tensor x pipeline x context processes, each with one
    device."""
    shards: Count | None = None
    """How many ranks share one copy of the weights. Fewer than `parallel.data` is HSDP. When null,
    all of them do."""
    offload: Literal["none", "optimizer", "parameters"] = "none"
    """What waits in host memory, off the GPU: the optimizer's state between updates; or that, the
    weights and the gradients, with the optimizer running on the CPU."""
    bucket_mb: Count = 256
    """New weights go to the samplers in pieces of this many MiB."""
    tensor: Count = 1
    """Ranks that share each layer's matrices, and the vocabulary."""
    sequence: bool = False
    """Between a layer's blocks, those ranks share out the tokens too. It saves activations."""
    pipeline: Count = 1
    """Stages that share out the layers."""
    virtual_stages: Count = 1
    """How many separate runs of layers each stage holds. Above 1, the schedule is interleaved."""
    context: Count = 1
    """Ranks that share out the tokens of each micro-batch."""
    expert: Count = 1
    """Data-parallel ranks that share out each layer's experts. It adds no processes."""
    sampler_tensor: Count = 1
    """Devices that share one built-in sampler, for a model that does not fit on one."""

    @property
    def ranks(self) -> int:
        return self.data * self.tensor * self.pipeline * self.context

    @property
    def needs_shared_tier(self) -> bool:
        return self.ranks > self.data

    @property
    def cuts_model(self) -> bool:
        """Whether a rank computes only a part of each pass."""
        return self.needs_shared_tier or self.expert > 1

    def describe(self, over: "ParallelConfig | None" = None) -> str:
        """As settings on a command line. They also undo whatever `over` has set."""
        keys = ("data", "shards", "tensor", "sequence", "pipeline", "virtual_stages", "context")
        usual, found = ParallelConfig(), []
        for key in (*keys, "expert", "sampler_tensor", "offload"):
            if (value := getattr(self, key)) != getattr(usual, key) or value != getattr(
                over or usual, key
            ):
                found.append(f"parallel.{key}={str('null' if value is None else value).lower()}")
        return " ".join(found) or "parallel.data=1"


class PlacementConfig(Section):
    ray: Annotated[str, AfterValidator(_address)] | None = None
    """A running Ray cluster to attach to: `auto` or HOST:PORT. When null, all is on this
    machine."""
    samplers: Count | None = None
    """Samplers with devices of their own. When null, sampling takes turns with training on the
    learner's devices; or, with a `rollout.max_lag`, there is one."""
    cpus: Count | None = None
    """Cores for each learner rank and sampler. When null, they divide this machine's, or ask Ray
    for one each."""
    wait: Seconds = 60.0
    """Seconds to wait at the start for Ray to find room."""
    timeout: Seconds = 600.0
    """Seconds after which a worker that is stuck counts as hung. It is also how long a lost node
    or server may take to come back, and an engine to start."""
    max_restarts: Annotated[Int, Field(ge=0)] = 3
    """How often the learner is restarted, and each sampler replaced, before the run gives up."""


class EngineConfig(Section):
    urls: Annotated[tuple[Annotated[str, AfterValidator(_url)], ...], Listed] = ()
    """Running vLLM or SGLang servers to attach to, one for each replica. When empty, Burnish starts
    and stops its own."""
    command: Annotated[tuple[Text, ...], Listed] = ()
    """What starts a server, before its arguments, if the engine is installed elsewhere. Such as
    `[/opt/vllm/bin/vllm, serve]`."""
    options: Annotated[dict[str, Any], AfterValidator(storable)] = Field(default={})
    """The engine's own flags, such as `{max-num-seqs: 512, enforce-eager: true}`."""
    gpus: Count = 1
    """The tensor-parallel size of each server."""
    transfer: Literal["auto", "storage", "direct"] = "auto"
    """How new weights reach a server: through files in the run folder, or from GPU to GPU. `auto`
    is direct for servers that Burnish starts from its own Python environment, on GPUs of their own,
    without LoRA."""
    concurrency: Count = 256
    """The most responses that one server is asked for at once."""
    retries: Annotated[Int, Field(ge=0)] = 3
    """How often a failed request is sent again, before its server counts as dead."""
    api_key_env: Text | None = None
    """The environment variable that holds the key of the servers at `engine.urls`."""
