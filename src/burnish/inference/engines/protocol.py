"""The interface that hides how vLLM and SGLang differ in flags, HTTP routes and JSON fields."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from burnish.config.scale import normalize_flags
from burnish.config.schema import ModelConfig
from burnish.types import Sampling, TokenIds

Protection = Literal["socket", "key"]
"""How an engine is protected from the machine's other users: it listens on a Unix socket in a
private folder, or it requires an API key that is kept in a private file."""
TransferKind = Literal["storage", "broadcast", "ipc"]
"""How an engine gets new weights: from files, from rank 0 over NCCL, or through CUDA IPC."""


class HttpRequest(NamedTuple):
    """A POST request with a JSON body."""

    path: str
    body: Mapping[str, Any] = {}


class EngineLaunchSpec(NamedTuple):
    """The settings from which an engine's command-line flags are built."""

    model: ModelConfig
    dtype: str
    max_length: int
    """The maximum number of tokens in a prompt plus its response."""
    gpus: int
    """The tensor-parallel size, or 0 on a CPU."""
    sleeps: bool
    """Whether the engine shares the learner's GPUs, and so must free its memory during training."""
    transfer: TransferKind


class GenerationRequest(NamedTuple):
    """A request for one response, before it is translated to an engine's JSON fields."""

    prompt_ids: TokenIds
    """The prompt's token ids, with one placeholder per image, which the engine expands."""
    limit: int
    seed: int
    sampling: Sampling
    end_tokens: TokenIds
    adapter: str | None
    images: Sequence[str] = ()
    """The prompt's images, as data URLs."""


class TransferGroup(NamedTuple):
    """A process group for broadcasting weights from learner rank 0 to an engine's GPUs."""

    address: str
    port: int
    size: int
    backend: str

    @property
    def name(self) -> str:
        return f"burnish-{self.port}"

    def join_fields(self) -> dict[str, Any]:
        """Return the JSON fields that an engine needs to join this group, as ranks 1 and up."""
        place = {"master_address": self.address, "master_port": self.port}
        return {**place, "rank_offset": 1, "world_size": self.size}


class TensorSpec(NamedTuple):
    """Describes a weight to the engine that is about to receive it."""

    name: str
    dtype: str
    shape: list[int]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> list["TensorSpec"]:
        return [cls(n, str(x.dtype).removeprefix("torch."), [*x.shape]) for n, x in tensors.items()]


class EngineProtocol(Protocol):
    """Builds the command line and the HTTP requests for one kind of engine. It sends nothing."""

    title: str
    command: tuple[str, ...]
    environment: Mapping[str, str]
    pause: HttpRequest
    """The request that pauses generation. Running requests return their tokens so far."""
    resume: HttpRequest
    reset_cache: HttpRequest
    sleep: HttpRequest
    wake: HttpRequest
    begin_update: HttpRequest
    """The request that starts a weight update. It is sent before the `receive` requests."""
    end_update: HttpRequest

    def rendezvous_variable(self, arguments: Sequence[str]) -> str | None:
        """Return the name of the environment variable that sets the engine's rendezvous file.

        The engine's ranks find each other through that file, without opening a port. Returns None
        if an engine with these command-line `arguments` needs no such variable, or cannot use it.
        """

    def protection(self, arguments: Sequence[str]) -> Protection | None:
        """Return how to keep other users of the machine from calling the engine.

        Returns None if the engine's command-line `arguments` rule out any protection.
        """

    def flags(self, launch: EngineLaunchSpec) -> dict[str, Any]:
        """Return the command-line flags, by name without the leading dashes."""

    def generate(self, request: GenerationRequest) -> HttpRequest:
        """Return the HTTP request that samples one response."""

    def parse_response(self, reply: Any) -> tuple[Sequence[int], Sequence[float]]:
        """Extract the sampled tokens and their log-probs from the reply to `generate`."""

    def prompt_matches(self, reply: Any, prompt_ids: Sequence[int]) -> bool:
        """Return whether `reply` shows that the engine's prompt matches `prompt_ids`.

        `prompt_ids` is the prompt with its images expanded to tokens as Burnish expands them.
        """

    def load_weights(self, folder: Path) -> HttpRequest: ...

    def load_adapter(self, name: str, folder: Path) -> HttpRequest: ...

    def unload_adapter(self, name: str) -> HttpRequest: ...

    def join_group(self, group: TransferGroup) -> HttpRequest:
        """Return the request that makes the engine join a process group for weight broadcasts."""

    def receive(self, group: TransferGroup, tensors: Sequence[TensorSpec]) -> HttpRequest:
        """Return the request that makes the engine receive and load `tensors` over `group`.

        Each tensor arrives in a separate broadcast.
        """


def as_arguments(flags: Mapping[str, Any], options: Mapping[str, Any]) -> list[str]:
    """Build command-line arguments from Burnish's `flags`, overridden by the user's `options`.

    A flag whose value is False or None is left out.
    """
    arguments = []
    for name, value in {**flags, **normalize_flags(options)}.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            arguments.append(f"--{name}")
            arguments += [x if isinstance(x, str) else json.dumps(x) for x in values]
    return arguments
