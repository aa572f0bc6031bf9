"""The request and result types that all APIs are translated to, and the `ChatSession` protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from burnish.images import plain_ids
from burnish.types import Message, TokenIds, ToolSchema, Trajectory


@dataclass(frozen=True)
class ChatRequest:
    """A client's request for the next assistant turn. Fields that it did not set are None."""

    messages: Sequence[Message]
    tools: Sequence[ToolSchema] = ()
    n: int = 1
    """The number of replies to sample."""
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    """The number of most probable tokens to sample from. 0 means no limit."""
    seed: int | None = None
    thinking: bool | None = None
    """Turns the chat template's thinking mode on or off."""
    is_retry: bool = False
    """Whether the client says that it has sent this request before."""
    on_progress: Callable[["ChatResult"], None] | None = field(default=None, compare=False)
    """A callback for streaming, set only if the client requested a stream. A session may call it
    with the partial reply, whose reasoning and content should be prefixes of the finished
    reply's."""


@dataclass(frozen=True)
class ChatChoice:
    """One sampled reply, as a client receives it."""

    message: Message
    """The assistant message. Reasoning, tool calls and any stop string are removed from its
    `content`. Each tool call has an id."""
    finish: Literal["stop", "length", "tool_calls"]
    trajectory: Trajectory
    stop_string: str | None = None
    """The stop string that ended the reply, if one did."""
    decode_token: Callable[[int], str] = field(default=str, compare=False)
    """Returns a token's text, for a client that requests log-probs."""


@dataclass(frozen=True)
class ChatResult:
    """The replies to one request."""

    choices: Sequence[ChatChoice]

    @property
    def prompt_ids(self) -> TokenIds:
        return tuple(plain_ids(self.choices[0].trajectory.prompt_ids))

    @property
    def sampled_tokens(self) -> int:
        return sum(len(choice.trajectory.response_ids) for choice in self.choices)


PROMPT_TOO_LONG = "context_length_exceeded"
"""The error `code` for a prompt that is too long. Clients respond by shortening their history."""


class RequestError(Exception):
    """An error to return to the client. Each API formats it as its own kind of error body."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class ChatSession(Protocol):
    """Answers the requests that come with one API key."""

    @property
    def model(self) -> str:
        """The model's name, for `/v1/models` and for responses."""

    async def complete(self, request: ChatRequest) -> ChatResult:
        """Sample the replies, or raise `RequestError`. It is canceled if the client disconnects."""
