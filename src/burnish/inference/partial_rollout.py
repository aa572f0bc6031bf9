"""Partial rollouts: responses that are assembled from chunks, and the rule for where they end.

The chunks of one response may come from different replicas and different versions of the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from burnish.chat.chat_format import ChatFormat
from burnish.types import ExpertRoutes, FinishReason, Request, Trajectory


class ResponseChunk(NamedTuple):
    """The tokens that an engine sampled for one request, until it ended or was aborted."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    routes: ExpertRoutes = ()


@dataclass
class PartialRollout:
    """A response in progress, with the version of the weights that sampled each token."""

    request: Request
    chat: ChatFormat
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: FinishReason | None = None
    routes: ExpertRoutes = ()

    def extend(self, chunk: ResponseChunk, version: int) -> None:
        """Append newly sampled tokens, up to an end token, a stop string or the length limit.

        The end is detected here because an engine sees only its own chunk, and a stop string may
        span two chunks.
        """
        self.routes += chunk.routes[len(self.routes) :]
        for token, logprob in zip(chunk.tokens, chunk.logprobs, strict=True):
            self.tokens.append(token)
            self.logprobs.append(logprob)
            self.versions.append(version)
            self.finish = check_finish(self.tokens, len(self.tokens), self.request, self.chat)
            if self.finish:
                return

    def next_request(self) -> Request:
        """Return the request for the rest of the response, with its tokens added to the prompt."""
        if not self.tokens:
            return self.request
        return replace(
            self.request,
            prompt_ids=(*self.request.prompt_ids, *self.tokens),
            limit=self.request.max_tokens - len(self.tokens),
            resumed_after=len(self.tokens),
        )

    def to_trajectory(self) -> Trajectory:
        assert self.finish
        return Trajectory(
            self.request.prompt_ids,
            tuple(self.tokens),
            tuple(self.logprobs),
            self.chat.decode(self.request.prompt_ids, special=True),
            self.chat.reply_text(self.tokens),
            self.finish,
            self.versions[0],
            later_versions=tuple(self.versions) if len(set(self.versions)) > 1 else (),
            routes=self.routes[: len(self.request.prompt_ids) + len(self.tokens) - 1],
        )


def check_finish(
    tokens: list[int], count: int, request: Request, chat: ChatFormat
) -> FinishReason | None:
    """Return a response's finish reason, or None if it has not finished.

    The response is the last `count` of `tokens`.
    """
    if tokens[-1] in chat.end_tokens:
        return "stop"
    if stop := request.sampling.stop:
        # A stop string spans at most one token per byte. Decode one token more, because decoding
        # may drop the first token's leading space.
        window = min(count, max(len(text.encode()) for text in stop) + 1)
        tail = chat.decode(tokens[-window:], special=True)
        if any(text in tail for text in stop):
            return "stop"
    return "length" if count == request.max_tokens else None
