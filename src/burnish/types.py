"""What passes between the layers, and the protocols that hide where work is done."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

TokenIds = tuple[int, ...]
Routes = tuple[bytes, ...]
"""For each token that was run, the experts that it went to: int16 [routers, k]."""
Message = dict[str, Any]
"""Of a chat, with a `role` and a `content`."""
Prompt = str | list[Message]
Finish = Literal["stop", "length", "error"]
Metrics = dict[str, float]
NamedWeights = Iterable[tuple[str, "Tensor"]]
Weights = Any
"""From a run's learner to its sampler: `NamedWeights` in one process, else a way to fetch them."""
PendingSave = Callable[[], None]
"""Waits for work that goes on in the background."""


@dataclass(frozen=True)
class Task:
    """One row of the user's data."""

    prompt: Prompt
    answer: Any
    columns: Mapping[str, Any]
    origin: str
    """Where to find the row, for messages: `train.jsonl, line 12`."""
    source: str = ""
    """The name of the source that it came from, which decides its reward."""
    trained_on: bool = False
    """Whether this is an evaluation task whose prompt is also in the training data."""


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
    samples: tuple[int, ...] | None = None
    """The numbers of the samples to draw, if not all of `Sampling.samples`."""
    limit: int | None = None
    """The longest response, if that is under `Sampling.max_new_tokens`."""
    continues: int = 0
    """How much of the prompt is a prompt and response of the session's last round."""

    def numbers(self, sampling: Sampling) -> Sequence[int]:
        return range(sampling.samples) if self.samples is None else self.samples

    def longest(self, sampling: Sampling) -> int:
        return min(self.limit or sampling.max_new_tokens, sampling.max_new_tokens)


class CodecStamp(NamedTuple):
    """What keys a codec's random numbers for a trajectory, however it is packed."""

    step: int
    prompt: int
    response: int
    """The sample ids of its prompt's tokens, and of the rest."""


@dataclass(frozen=True)
class Trajectory:
    """A prompt, and what followed it: one reply, or several with observations between them.

    A reply includes the end token that stopped it.
    """

    prompt_ids: TokenIds
    response_ids: TokenIds
    logprobs: tuple[float, ...]
    """The sampler's log-prob of each token that it sampled."""
    prompt_text: str
    """The prompt as the model saw it, after the chat template."""
    text: str
    finish: Finish
    version: int
    """How many steps had trained the weights that sampled its first token."""
    observed: frozenset[int] = frozenset()
    """The places in `response_ids` of the tokens that the model did not sample."""
    later_versions: tuple[int, ...] = ()
    """The version for each sampled token, if they are not all `version`."""
    routes: Routes = ()
    """Of the prompt, and of all the response but its last token. Only under `moe.replay`."""
    stamp: CodecStamp | None = None
    """If passes over it are coded."""

    @property
    def versions(self) -> tuple[int, ...]:
        return self.later_versions or (self.version,) * len(self.logprobs)

    @property
    def sampled(self) -> list[int]:
        """The places that are not `observed`. Only these are scored and trained."""
        return [place for place in range(len(self.response_ids)) if place not in self.observed]


@dataclass(frozen=True)
class RewardInput:
    """What a reward is shown of an episode."""

    task: Task
    response: str
    """The last reply."""
    response_ids: TokenIds = ()
    """Every token that the model sampled."""
    finish: Finish = "stop"
    prompt_text: str = ""
    """What the model saw before the last reply."""
    history: Sequence[Message] = ()
    """The replies and observations that came between the prompt and the last reply."""
    step: int = 0
    """How many steps had trained the model."""


class Fault(NamedTuple):
    """How a reward or an environment broke."""

    message: str
    traceback: str = ""


@dataclass(frozen=True)
class Grade:
    reward: float | None
    """None when the response could not be judged, which is not the same as 0."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    fault: Fault | None = None
    """Set when there is no reward because something broke."""
    timed_out: bool = False
    extracted: str | None = None
    """The answer that the reward read in the response: empty if it found none, and None if it
    does not say. Responses with the same one vote together in majority@k."""


@dataclass(frozen=True)
class Episode:
    """One graded try at a task."""

    trajectories: Sequence[Trajectory]
    """More than one if the chat template rewrote history, and none if it crashed at once."""
    grade: Grade
    finish: Finish
    counts: Mapping[str, float] = field(default_factory=dict)
    """Of its turns and tool calls, if it could have several."""

    @property
    def tokens(self) -> int:
        """How many the model sampled."""
        return sum(len(trajectory.logprobs) for trajectory in self.trajectories)


@dataclass(frozen=True)
class Group:
    """The episodes of one task."""

    task: Task
    episodes: Sequence[Episode]
    greedy_reward: float | None = None
    """Of one more episode, played greedily, if the algorithm asks for it."""

    @property
    def rewards(self) -> list[float | None]:
        return [episode.grade.reward for episode in self.episodes]

    @property
    def judged(self) -> list[float]:
        return [reward for reward in self.rewards if reward is not None]

    @property
    def flat(self) -> bool:
        """Whether no episode did better than another."""
        return len(set(self.judged)) < 2


class LossInputs(NamedTuple):
    """What the policy's loss knows of each token besides the model's output. All [tokens]."""

    weight: Tensor
    """The token's share of the update's loss. Fixed before any split, so no split changes it."""
    advantage: Tensor
    sampler_logprob: Tensor
    old_logprob: Tensor
    """The learner's, before the step's first update. The sampler's if that pass is not run."""
    reference_logprob: Tensor


@dataclass(frozen=True)
class Example:
    """What stays together in one micro-batch: an episode, or a pair of responses."""

    trajectories: Sequence[Trajectory]
    signals: Any
    """A named tuple of tensors, such as `LossInputs`, over the sampled tokens of them all."""


class ExampleSegments(NamedTuple):
    """How the tokens of a micro-batch divide into its examples."""

    lengths: list[int]

    def sums(self, tokens: Tensor) -> Tensor:
        """From [tokens] to [examples], in a fixed order on any device."""
        import torch

        return torch.stack([run.sum() for run in tokens.split(self.lengths)])

    def spread(self, examples: Tensor) -> Tensor:
        """From [examples] to [tokens]."""
        import torch

        return torch.cat([x.expand(n) for x, n in zip(examples, self.lengths, strict=True)])

    def means(self, tokens: Tensor) -> Tensor:
        """For each token, the mean of its example's."""
        import torch

        return torch.cat([run.mean().expand(len(run)) for run in tokens.split(self.lengths)])


class Scores(NamedTuple):
    """The policy's output at each sampled token. Both [tokens], float32, in nats."""

    logprob: Tensor
    entropy: Tensor

    @property
    def value(self) -> Tensor:
        """A model with a value head gives that in the first place."""
        return self.logprob


class LossTerms(NamedTuple):
    """Weighted sums over one micro-batch. The learner adds them up and divides by nothing."""

    loss: Tensor
    metrics: Mapping[str, Tensor]


Loss = Callable[[Scores, Any, ExampleSegments], LossTerms]
"""Its second argument is the examples' signals, joined."""


@dataclass(frozen=True)
class Update:
    """What one optimizer update did."""

    metrics: Metrics
    """The sums of the loss's terms, and `grad_norm`."""
    scores: Sequence[Scores]
    """For each trajectory of each example, from the weights before the update."""
    applied: bool
    """False when the gradient was not finite, and the weights were left alone."""


Deliver = Callable[[int, int, Trajectory], None]
"""Takes the place of a request, the number of a sample, and its response."""
Round = Callable[[Sequence[Request], Deliver], None]
"""Samples the responses to some requests, and delivers each as soon as it ends."""


class Sampler(Protocol):
    def session(self, sampling: Sampling, turns: bool = False) -> AbstractContextManager[Round]:
        """With `turns`, rounds continue each other."""

    def load(self, weights: Weights, version: int) -> None:
        """Sample from these weights from now on. Only a `Fleet` allows this within a session."""


class StepMetrics(Protocol):
    """What measures a step's work, wherever that is done."""

    def begin(self, step: int) -> None:
        """Before the learner's first pass. This is also when a codec's Q may change."""

    def report(self) -> Metrics: ...


class Scorer(Protocol):
    """A model that is only read, such as the reference."""

    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        """The scores of each trajectory's sampled tokens, with no gradient."""


class Restorable(Protocol):
    def restore(self, folder: Path) -> None:
        """Return to the state that `save` wrote, bit for bit."""


class Checkpointable(Restorable, Protocol):
    def save(self, folder: Path) -> PendingSave | None:
        """Write all that training changes, the optimizer's state included.

        Training may go on as soon as this returns, even if the writing is not finished.
        """

    def export(self, folder: Path) -> None:
        """Write the model and its tokenizer, for `from_pretrained`."""


class Learner(Scorer, Checkpointable, Protocol):
    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        """One optimizer update on the sum of `loss` over `examples`."""

    def weights(self) -> Weights:
        """The current parameters, for `Sampler.load`."""

    def largest_weight(self) -> float:
        """The largest magnitude among the trained weights. Infinity if one is not finite."""
