"""What passes between the layers, and the two protocols that hide where work is done."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

TokenIds = tuple[int, ...]
Prompt = str | list[dict[str, Any]]
"""Plain text, or chat messages with a `role` and a `content` each."""
Finish = Literal["stop", "length"]
Metrics = dict[str, float]
NamedWeights = Iterable[tuple[str, "Tensor"]]


@dataclass(frozen=True)
class Task:
    """One row of the user's data."""

    prompt: Prompt
    answer: Any
    columns: Mapping[str, Any]
    origin: str
    """Where to find the row, for messages: `train.jsonl, line 12`."""


@dataclass(frozen=True)
class Question:
    """A task, with its prompt as the model sees it."""

    task: Task
    prompt_ids: TokenIds


@dataclass(frozen=True)
class Distribution:
    """How logits become the policy. Sampler, learner and reference all apply the same one."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Sampling:
    distribution: Distribution
    samples: int
    max_new_tokens: int
    stop: tuple[str, ...] = ()
    trained: bool = False
    """Whether an update on the responses comes next, so that their pass is worth keeping."""


@dataclass(frozen=True)
class Request:
    prompt_ids: TokenIds
    stream: tuple[int, ...]
    """With a sample's number, this alone seeds the sample's random numbers."""


@dataclass(frozen=True)
class Trajectory:
    """One sampled response. It includes the end token that stopped it."""

    prompt_ids: TokenIds
    response_ids: TokenIds
    logprobs: tuple[float, ...]
    """The sampler's log-prob of each response token."""
    prompt_text: str
    """The prompt as the model saw it, after the chat template."""
    text: str
    finish: Finish
    version: int
    """How many steps had trained the weights that sampled it."""


@dataclass(frozen=True)
class Grade:
    reward: float | None
    """None when the response could not be judged, which is not the same as 0."""
    metrics: Mapping[str, float]
    error: str | None = None
    """Set when there is no reward because the reward function broke."""


@dataclass(frozen=True)
class Group:
    """The graded responses to one task."""

    task: Task
    trajectories: Sequence[Trajectory]
    grades: Sequence[Grade]

    @property
    def rewards(self) -> list[float | None]:
        return [grade.reward for grade in self.grades]


class Signals(NamedTuple):
    """What the loss knows of each response token besides the model's output. All [tokens]."""

    weight: Tensor
    """The token's share of the update's loss. Fixed before any split, so no split changes it."""
    advantage: Tensor
    sampler_logprob: Tensor
    reference_logprob: Tensor


@dataclass(frozen=True)
class Example:
    """A response to train on."""

    trajectory: Trajectory
    signals: Signals


class Scores(NamedTuple):
    """The policy's output at each response token. Both [tokens], float32, in nats."""

    logprob: Tensor
    entropy: Tensor


class LossTerms(NamedTuple):
    """Weighted sums over one micro-batch. The learner adds them up and divides by nothing."""

    loss: Tensor
    metrics: Mapping[str, Tensor]


Loss = Callable[[Scores, Signals], LossTerms]


@dataclass(frozen=True)
class Update:
    """What one optimizer update did."""

    metrics: Metrics
    """The sums of the loss's terms, and `grad_norm`."""
    scores: Sequence[Scores]
    """For each example, from the weights before the update."""
    applied: bool
    """False when the gradient was not finite, and the weights were left alone."""


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Trajectory]]:
        """`sampling.samples` responses to each request, in the requests' order."""

    def load(self, weights: NamedWeights, version: int) -> None:
        """Sample from these weights from now on."""


class Scorer(Protocol):
    """A model that is only read, such as the reference."""

    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        """The scores of each trajectory's response tokens, with no gradient."""


class Learner(Scorer, Protocol):
    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        """One optimizer update on the sum of `loss` over `examples`."""

    def weights(self) -> NamedWeights:
        """The current parameters, for `Sampler.load`."""

    def save(self, folder: Path) -> None:
        """Write what `export` does, and the optimizer's state."""

    def restore(self, folder: Path) -> None:
        """Return to the state that `save` wrote, bit for bit."""

    def export(self, folder: Path) -> None:
        """Write the model and its tokenizer, for `from_pretrained`."""
