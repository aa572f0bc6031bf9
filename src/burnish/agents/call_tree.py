"""Tracks which earlier reply each of an agent's requests continues, to build its trajectories.

Clients trim replies and re-serialize tool arguments, so a request's history is matched to the
sampled replies as messages, and not as text. Any other change to a history starts a new branch.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from burnish.chat.chat_format import ChatFormat
from burnish.chat.renderer import Conversation
from burnish.rollout.context import TokenContext, extend_trajectory
from burnish.types import Message, Trajectory


@dataclass(frozen=True, eq=False)
class SampledReply:
    """One reply to one of the agent's requests."""

    context: TokenContext
    trajectory: Trajectory
    message: Message
    """The whole reply as a message. Unlike the agent's copy, it is not cut at a stop string."""
    parent: "SampledReply | None"
    """The earlier reply whose sampled tokens are the start of this one's prompt."""
    position: tuple[int, ...]
    """A sort key that does not depend on which of several concurrent branches finished first."""


class CallTree:
    """The replies that an episode's agent has received, in order."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self.replies: list[SampledReply] = []
        self._by_history: dict[bytes, SampledReply] = {}
        """Each reply, by the digest of the conversation that ends with it."""

    def tokenize(self, conversation: Conversation) -> tuple[TokenContext, SampledReply | None]:
        """Return a request's tokens, and the reply whose sampled tokens they continue, if any."""
        messages = conversation.messages
        for index, digest in reversed(list(enumerate(self._digests(conversation)))):
            if earlier := self._by_history.get(digest):
                turn, later = messages[index], messages[index + 1 :]
                context = earlier.context.after(earlier.trajectory, turn, later)
                return context, earlier if context.continues_reply else None
        return TokenContext.start(self._chat, conversation), None

    def next_position(self, parent: SampledReply | None) -> tuple[int, ...]:
        """Return the start of a new reply's sort key (`position`). The caller appends its seed.

        A reply with no parent starts a new conversation, which sorts after all conversations that
        already have replies.
        """
        return parent.position if parent else (len(self.replies),)

    def add(self, reply: SampledReply) -> None:
        """Record a reply that the agent has received."""
        self.replies.append(reply)
        *_, digest = self._digests(reply.context.conversation.followed_by(reply.message))
        self._by_history[digest] = reply

    def was_cut_off(self, text: str) -> bool:
        """Return whether `text` is the content of a reply that was truncated at its token limit.

        If several replies have this content, all of them must have been truncated.
        """
        same = [x for x in self.replies if x.message["content"].strip() == text.strip()]
        return {reply.trajectory.finish for reply in same} == {"length"}

    def trajectories(self) -> list[Trajectory]:
        """Return one trajectory for each branch, so that each sampled token is in exactly one."""
        extend = partial(extend_trajectory, self._chat)
        return [reduce(extend, (x.trajectory for x in branch)) for branch in self._branches()]

    def replies_by_branch(self) -> list[SampledReply]:
        """Return the replies in the order in which `trajectories` holds their tokens."""
        return [reply for branch in self._branches() for reply in branch]

    def _branches(self) -> list[list[SampledReply]]:
        """Return each branch's replies, in order.

        A reply's first child extends its branch, and each further child starts a new branch.
        """
        by_last_reply: dict[SampledReply, list[SampledReply]] = {}
        for reply in sorted(self.replies, key=lambda reply: reply.position):
            earlier = by_last_reply.pop(reply.parent, []) if reply.parent else []
            by_last_reply[reply] = [*earlier, reply]
        return list(by_last_reply.values())

    def _digests(self, conversation: Conversation) -> Iterator[bytes]:
        """Yield a digest of the conversation up to and including each of its messages."""
        running = hashlib.sha256(_encode([conversation.tools, conversation.thinking]))
        for message in conversation.messages:
            running.update(_encode(self._comparable_parts(message)))
            yield running.digest()

    def _comparable_parts(self, message: Message) -> Any:
        """Return the parts of a message that clients keep when they send it back."""
        if message["role"] != "assistant":
            return message
        reasoning, content = self._chat.renderer.split_reasoning(message)
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return [reasoning, content.strip(), calls]


def _encode(value: Any) -> bytes:
    """Serialize a JSON value canonically: keys are sorted, and 2.0 is written as 2."""
    text = json.dumps(value, sort_keys=True, default=lambda image: image.digest)
    return json.dumps(json.loads(text, parse_float=_parse_number)).encode()


def _parse_number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number
