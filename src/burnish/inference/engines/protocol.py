"""What differs from one engine to another: its command line, and its routes and fields."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from burnish.config.schema import LoraConfig
from burnish.types import Sampling, TokenIds


class HttpRequest(NamedTuple):
    path: str
    body: Mapping[str, Any] = {}


class EngineLaunchSpec(NamedTuple):
    """What a server is started for."""

    model: str
    revision: str | None
    trust_remote_code: bool
    dtype: str
    longest: int
    lora: LoraConfig
    gpus: int
    """0 on a CPU."""
    sleeps: bool
    """Whether it takes turns with the learner on its GPUs."""
    direct: bool


class GenerationRequest(NamedTuple):
    """For one response."""

    prompt_ids: TokenIds
    limit: int
    seed: int
    sampling: Sampling
    end_tokens: TokenIds
    adapter: str | None


class TransferGroup(NamedTuple):
    """A process group for direct weight transfer: the first rank, then an engine's GPUs."""

    address: str
    port: int
    size: int
    backend: str

    @property
    def name(self) -> str:
        return f"burnish-{self.port}"


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    shape: list[int]


class EngineProtocol(Protocol):
    title: str
    command: tuple[str, ...]
    environment: Mapping[str, str]
    pause: HttpRequest
    """Ends the responses under way, which are returned as far as they have come."""
    resume: HttpRequest
    reset_cache: HttpRequest
    sleep: HttpRequest
    wake: HttpRequest
    begin_update: HttpRequest
    """Precedes the `receive` requests of a direct transfer."""
    end_update: HttpRequest

    def rendezvous_variable(self, arguments: Sequence[str]) -> str | None:
        """Return the variable that moves its ranks' rendezvous from a public port to a file."""

    def flags(self, launch: EngineLaunchSpec) -> dict[str, Any]: ...

    def ask(self, asking: GenerationRequest) -> HttpRequest: ...

    def read(self, reply: Any) -> tuple[Sequence[int], Sequence[float]]:
        """The tokens, and their log-probs."""

    def load_weights(self, folder: Path) -> HttpRequest: ...

    def load_adapter(self, name: str, folder: Path) -> HttpRequest: ...

    def unload_adapter(self, name: str) -> HttpRequest: ...

    def join_group(self, group: TransferGroup) -> HttpRequest: ...

    def receive(self, group: TransferGroup, tensors: Sequence[TensorSpec]) -> HttpRequest:
        """Return the request that makes it load these tensors, from one broadcast each."""


def as_arguments(flags: Mapping[str, Any], options: Mapping[str, Any]) -> list[str]:
    """The user's `options` go over our `flags`. False or null leaves a flag out."""
    own = {name.lstrip("-").replace("_", "-"): value for name, value in options.items()}
    arguments = []
    for name, value in {**flags, **own}.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            arguments += [
                f"--{name}",
                *(x if isinstance(x, str) else json.dumps(x) for x in values),
            ]
    return arguments
