"""A response as it is put together from pieces, which other servers or weights may have sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from burnish.chat.chat_format import ChatFormat
from burnish.inference.generation import finish_of
from burnish.types import Finish, Request, Routes, Sampling, Trajectory

_RESUMED = 2**31
"""Sets the random streams of later pieces apart from all others."""


class ResponseChunk(NamedTuple):
    """What a server sampled of one response, until that ended or the server was stopped."""

    place: int
    """Of its request, among those that the server was given."""
    sample: int
    tokens: Sequence[int]
    logprobs: Sequence[float]
    routes: Routes = ()


@dataclass
class PartialRollout:
    request: Request
    sample: int
    limit: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: Finish | None = None
    routes: Routes = ()

    def extend(
        self, piece: ResponseChunk, version: int, chat: ChatFormat, sampling: Sampling
    ) -> None:
        """Where it ends is decided here, since a server sees only its own piece."""
        self.routes += piece.routes[len(self.routes) :]
        for token, logprob in zip(piece.tokens, piece.logprobs, strict=True):
            self.tokens.append(token)
            self.logprobs.append(logprob)
            self.versions.append(version)
            self.finish = finish_of(self.tokens, chat, sampling.stop, self.limit)
            if self.finish:
                return

    def rest(self) -> Request:
        """For the next piece, once there has been one."""
        return Request(
            (*self.request.prompt_ids, *self.tokens),
            (*self.request.stream, _RESUMED, len(self.tokens)),
            (self.sample,),
            self.limit - len(self.tokens),
        )

    def trajectory(self, prompt_text: str, chat: ChatFormat) -> Trajectory:
        assert self.finish
        return Trajectory(
            self.request.prompt_ids,
            tuple(self.tokens),
            tuple(self.logprobs),
            prompt_text,
            chat.reply_text(self.tokens),
            self.finish,
            self.versions[0],
            later_versions=tuple(self.versions) if len(set(self.versions)) > 1 else (),
            routes=self.routes[: len(self.request.prompt_ids) + len(self.tokens) - 1],
        )


def drafts_for(request: Request, sampling: Sampling) -> list[PartialRollout]:
    return [
        PartialRollout(request, n, request.longest(sampling)) for n in request.numbers(sampling)
    ]


def requests_for(drafts: Sequence[PartialRollout]) -> list[Request]:
    """For unfinished responses to one prompt. Those with no token yet share a prefill."""
    fresh = tuple(draft.sample for draft in drafts if not draft.tokens)
    together = [replace(drafts[0].request, samples=fresh, limit=drafts[0].limit)] if fresh else []
    return together + [draft.rest() for draft in drafts if draft.tokens]
