"""The data types that layers exchange.

One step goes from `Task` to `Request`, `Trajectory`, `Episode`, `Group`, `Example` and `Update`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NotRequired, TypedDict

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.images import Image


TokenIds = tuple[int, ...]
"""A sequence of tokens. Those that stand for an image are `ImageToken`s (see `images.py`)."""
ExpertRoutes = tuple[bytes, ...]
"""The MoE experts chosen for each token that the model ran: int16 [routers, k] per token."""
ToolSchema = dict[str, Any]
"""A tool's description: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
FinishReason = Literal["stop", "length", "error"]
"""Why a response ended: an end token or stop string, a limit, or a crashed episode."""
Metrics = dict[str, float]
NamedWeights = Iterable[tuple[str, "Tensor"]]


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    """An assistant's call of a tool, in the form that chat templates take."""

    type: Literal["function"]
    function: FunctionCall
    id: NotRequired[str]


class Message(TypedDict):
    """One chat message. A field that does not apply is absent, and never None."""

    role: str
    """Usually "system", "user", "assistant" or "tool"."""
    content: str
    images: NotRequired[list[Any]]
    """An image for each `IMAGE_MARK` in the content. They are `Image`s once they are loaded."""
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    name: NotRequired[str]
    """In a tool's result, the tool's name."""
    tool_call_id: NotRequired[str]
    weight: NotRequired[float]
    """An assistant's turn with a weight of 0 is context for SFT, and is not trained."""


Prompt = str | list[Message]


def as_messages(prompt: Prompt) -> list[Message]:
    """Return a prompt as messages. Text becomes one message from the user."""
    return [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt


@dataclass(frozen=True)
class Task:
    """One row of the user's data."""

    prompt: Prompt
    answer: Any
    columns: Mapping[str, Any]
    origin: str
    """The row's location, for error messages: `train.jsonl, line 12`."""
    source: str = ""
    """The name of the row's data source, which decides the rewards that apply."""
    trained_on: bool = False
    """Whether this is an evaluation task whose prompt is also in the training data."""
    system: str | None = None
    """The row's `system` column. It is None if the prompt starts with a system message."""
    tools: tuple[ToolSchema, ...] = ()
    """The tools that the row offers to the model."""
    images: tuple[Image, ...] = ()
    """The prompt's images. Unless its messages hold them, they come before the user's text."""


@dataclass(frozen=True)
class TokenizedTask:
    """A task together with its tokenized prompt, after the chat template."""

    task: Task
    prompt_ids: TokenIds


@dataclass(frozen=True)
class Distribution:
    """The parameters that turn logits into token probabilities.

    The sampler, the learner and the reference model all apply the same ones.
    """

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters, like vLLM's `SamplingParams`."""

    distribution: Distribution
    samples: int
    """The number of responses to each prompt."""
    max_new_tokens: int
    stop: tuple[str, ...] = ()
    for_training: bool = False
    """Whether the responses will be trained on, unlike those of an evaluation."""


@dataclass(frozen=True)
class Request:
    """A request for the sampler to generate one response."""

    prompt_ids: TokenIds
    sampling: Sampling
    seed: tuple[int, ...]
    """The seed of the response's random numbers, so that they do not depend on when it runs."""
    limit: int | None = None
    """The maximum response length in tokens, if lower than `Sampling.max_new_tokens`."""
    group: Hashable = None
    """Requests of one group share prefixes, so they go to the same replica."""
    priority: int = 0
    """When the built-in engine is full, requests with a lower number go first."""
    concurrent_episodes: int = 0
    """The number of multi-turn episodes whose tokens the prefix cache should keep between turns. It
    is 0 if no later turn will continue this request."""
    resumed_after: int = 0
    """When this request resumes an interrupted response, the number of tokens already sampled. They
    are at the end of `prompt_ids`."""

    @property
    def max_tokens(self) -> int:
        """The maximum number of tokens to generate."""
        return min(self.limit or self.sampling.max_new_tokens, self.sampling.max_new_tokens)


@dataclass(frozen=True)
class Trajectory:
    """A prompt and the tokens after it: one reply, or several with observations between them.

    A reply includes the end token that stopped it.
    """

    prompt_ids: TokenIds
    response_ids: TokenIds
    logprobs: tuple[float, ...]
    """The sampler's log-prob of each token that it sampled."""
    prompt_text: str
    """The prompt as the model saw it, after the chat template."""
    text: str
    finish: FinishReason
    version: int
    """The weight version that sampled the first token: the training steps completed by then."""
    observed: frozenset[int] = frozenset()
    """The positions in `response_ids` of observation tokens, which the model did not sample."""
    later_versions: tuple[int, ...] = ()
    """The weight version of each sampled token. Empty if they all equal `version`."""
    routes: ExpertRoutes = ()
    """Expert routes for every token but the response's last. Set only with `moe.replay`."""
    tag: object = None
    """Data that a `StepHook` attaches, to tell the `LearnerHook` how to run this trajectory."""

    @classmethod
    def from_tokens(
        cls, prompt_ids: TokenIds, response_ids: TokenIds, logprobs: Sequence[float] | None = None
    ) -> Trajectory:
        """Make a trajectory without text, for a learner to score. `logprobs` default to zeros."""
        known = (0.0,) * len(response_ids) if logprobs is None else tuple(logprobs)
        return cls(prompt_ids, response_ids, known, "", "", "stop", 0)

    @property
    def versions(self) -> tuple[int, ...]:
        """The weight version that sampled each token."""
        return self.later_versions or (self.version,) * len(self.logprobs)

    @property
    def sampled(self) -> list[int]:
        """The positions of sampled tokens in `response_ids`. Only these are scored and trained."""
        return [index for index in range(len(self.response_ids)) if index not in self.observed]


@dataclass(frozen=True)
class RewardInput:
    """The view of an episode that reward functions receive."""

    task: Task
    response: str
    """The last reply."""
    response_ids: TokenIds = ()
    """Every token that the model sampled."""
    finish: FinishReason = "stop"
    prompt_text: str = ""
    """What the model saw before the last reply."""
    history: Sequence[Message] = ()
    """The replies and observations that came between the prompt and the last reply."""
    step: int = 0
    """The number of training steps that the model had taken."""
    message: Message | None = None
    """The last reply, with any reasoning and tool calls that were parsed from its tokens."""
    turn_lengths: Sequence[int] = ()
    """How many of `response_ids` each reply has. Empty for a response that was read from a file."""
    max_steps: int = 1
    """The run's number of training steps."""


class Fault(NamedTuple):
    """A description of an error in a reward function or an environment."""

    message: str
    traceback: str = ""


@dataclass(frozen=True)
class Grade:
    """The result of grading one episode: its reward, metrics and any failure."""

    reward: float | None
    """None if the response could not be graded, which differs from a reward of 0."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    fault: Fault | None = None
    """Set if there is no reward because of an error."""
    timed_out: bool = False
    extracted: str | None = None
    """The answer that the reward function extracted from the response.

    It is empty if there was none, and None if the function does not report one. Responses with the
    same answer vote together in majority@k.
    """
    token_rewards: tuple[float, ...] = ()
    """Optional per-token rewards, one for each sampled token. They are included in `reward`, and
    the rest of `reward` goes to the last token."""
    scores: Mapping[str, float | None] = field(default_factory=dict, compare=False)
    """The unweighted score from each reward function, environment or agent, by its name."""
    timeout_cause: str = field(default="", compare=False)
    """After a timeout, a sentence for error messages that says what timed out."""
    weights: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The weight of each of `scores` in `reward`. It is 1 for a name that is missing here."""


@dataclass(frozen=True)
class Episode:
    """One graded attempt at a task."""

    trajectories: Sequence[Trajectory]
    """The episode's token sequences. There is usually one, but several if the chat template rewrote
    earlier turns, and none if the episode crashed before its first reply."""
    grade: Grade
    finish: FinishReason
    counts: Mapping[str, float] = field(default_factory=dict)
    """Counts of turns and tool calls. Empty in a run with no environment or tools."""
    turn_lengths: tuple[int, ...] = ()
    """The token count of each reply, in the order of `trajectories`."""
    step_rewards: tuple[float, ...] = ()
    """An environment's reward for each reply. The grade's `reward` includes their sum."""
    reward_input: RewardInput | None = None
    """What the reward functions saw. None if the episode crashed or timed out."""
    messages: Sequence[Message] = field(default=(), compare=False, repr=False)
    """The conversation up to the last reply, as the chat template takes it. Empty for an agent."""

    @property
    def tokens(self) -> int:
        """The number of tokens that the model sampled."""
        return sum(len(trajectory.logprobs) for trajectory in self.trajectories)


@dataclass(frozen=True)
class Group:
    """All the episodes sampled for one task in one step: a GRPO group."""

    task: Task
    episodes: Sequence[Episode]
    greedy_reward: float | None = None
    """The reward of an extra, greedily decoded episode, if the algorithm needs one (ReMax)."""

    @property
    def rewards(self) -> list[float | None]:
        return [episode.grade.reward for episode in self.episodes]

    @property
    def graded_rewards(self) -> list[float]:
        """The rewards of the episodes that could be graded."""
        return [reward for reward in self.rewards if reward is not None]

    @property
    def flat(self) -> bool:
        """Whether all graded episodes have the same reward."""
        return len(set(self.graded_rewards)) < 2


class LossInputs(NamedTuple):
    """The per-token inputs of the policy loss, other than the model's output. All [tokens]."""

    weight: Tensor
    """The token's weight in the loss. It is fixed before the batch is split in any way."""
    advantage: Tensor
    sampler_logprob: Tensor
    old_logprob: Tensor
    """The log-prob before the step's first update: the learner's if it scored the episode, and
    otherwise the sampler's."""
    reference_logprob: Tensor
    old_entropy: Tensor
    """The entropy before the step's first update. This field and `reference_logprob` hold
    placeholder values unless the loss needs them."""
    regularizer_weight: Tensor
    """The token's weight in the KL term and the entropy bonus."""


@dataclass(frozen=True)
class Example:
    """A training example, never split across micro-batches: an episode or a preference pair."""

    trajectories: Sequence[Trajectory]
    signals: Any
    """The loss's inputs: a named tuple, such as `LossInputs`, of [sampled tokens] tensors."""


class ExampleSegments(NamedTuple):
    """The token count of each example in a micro-batch, with per-example reductions."""

    lengths: list[int]

    def sum_per_example(self, tokens: Tensor) -> Tensor:
        """Sum within each example, deterministically on any device: [tokens] to [examples]."""
        import torch

        return torch.stack([part.sum() for part in tokens.split(self.lengths)])

    def spread(self, examples: Tensor) -> Tensor:
        """Repeat each example's value for all its tokens: [examples] to [tokens]."""
        import torch

        return torch.cat([x.expand(n) for x, n in zip(examples, self.lengths, strict=True)])

    def broadcast_mean(self, tokens: Tensor) -> Tensor:
        """Replace each token's value with the mean over its example: [tokens] to [tokens]."""
        import torch

        return torch.cat([x.mean().expand(len(x)) for x in tokens.split(self.lengths)])


class Scores(NamedTuple):
    """The policy's output at each sampled token. Both [tokens], float32, in nats."""

    logprob: Tensor
    entropy: Tensor

    @property
    def value(self) -> Tensor:
        """The output of a model with a value head, which is stored in the `logprob` field."""
        return self.logprob


class LossTerms(NamedTuple):
    """A micro-batch's loss and metrics, already weighted, so the learner only adds them up."""

    loss: Tensor
    metrics: Mapping[str, Tensor]


Loss = Callable[[Scores, Any, ExampleSegments], LossTerms]
"""A loss function. Its second argument is the concatenated `signals` of the examples."""


@dataclass(frozen=True)
class Update:
    """The result of one optimizer update."""

    metrics: Metrics
    """The loss and its metrics, summed over micro-batches, and `grad_norm`."""
    scores: Sequence[Scores]
    """The scores of each trajectory of each example, under the weights before the update."""
    applied: bool
    """False if the update was skipped because the gradient was not finite."""
