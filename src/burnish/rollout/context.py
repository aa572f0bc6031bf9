"""Turns a growing conversation into token ids, and its replies into trajectories.

Sampled tokens are kept exactly as they were sampled, and are not tokenized again unless the chat
template rewrites the history.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from burnish.chat.chat_format import ChatFormat
from burnish.chat.renderer import Conversation
from burnish.data.lengths import LONG_TEXT, is_oversized
from burnish.errors import UserError
from burnish.types import Message, TokenIds, Trajectory


@dataclass(frozen=True)
class TokenContext:
    """A conversation, with the tokens from which its next reply is sampled."""

    chat: ChatFormat
    conversation: Conversation
    text: str
    tokens: TokenIds
    continues_reply: bool = False
    """Whether `tokens` start with the last reply's prompt and sampled tokens."""

    @classmethod
    def start(cls, chat: ChatFormat, conversation: Conversation) -> "TokenContext":
        """Render and tokenize a whole conversation."""
        text = chat.render(conversation)
        return cls(chat, conversation, text, chat.tokenize_conversation(conversation, text))

    def after(self, reply: Trajectory, turn: Message, later: Sequence[Message]) -> "TokenContext":
        """Return the context of the next reply, after `reply` and the `later` messages.

        `reply` was sampled from this context, and `turn` is that reply as a message. Its tokens are
        kept, unless the chat template rewrites the history.
        """
        chat, conversation = self.chat, self.conversation.followed_by(turn, *later)
        text = chat.render(conversation)
        if chat.tokenizer.chat_template:
            added = self._text_after_reply(reply.response_ids, turn, text)
        else:
            added = f"\n\n{chat.render(Conversation(later, (), conversation.origin))}\n\n"
        if added is None:
            return self.start(chat, conversation)
        # `added` is tokenized together with the token that closes the turn, since some tokenizers
        # add a space at the start of a text. If that token was sampled, its copy is dropped below.
        images = chat.renderer.list_images(replace(conversation, messages=[turn, *later]))
        tokens = chat.tokenize_with_images(added, images, conversation.origin, from_start=False)
        sampled = reply.prompt_ids + reply.response_ids
        if sampled[-1] in chat.end_tokens and tokens[:1] == sampled[-1:]:
            tokens = tokens[1:]
        return TokenContext(chat, conversation, text, sampled + tokens, continues_reply=True)

    def _text_after_reply(self, tokens: TokenIds, turn: Message, rendered: str) -> str | None:
        """Return what follows the reply `tokens` in `rendered`. None if the history was rewritten.

        A template that only trims the reply, or spaces its tool calls differently, has not
        rewritten it.
        """
        chat, renderer = self.chat, self.chat.renderer
        sampled, end = chat.reply_text(tokens, special=True), renderer.end_of(turn) or ""
        forms = [sampled, sampled.rstrip(), sampled.strip()]
        if end:
            with suppress(UserError):  # The template cannot show the reply as it was sampled.
                canonical = renderer.render_reply(self.conversation, turn)[1].rpartition(end)[0]
                forms += [
                    canonical,
                    chat.features.reasoning_format.without_leading_block(canonical),
                ]
        matches = [form for form in forms if rendered.startswith(self.text + form)]
        if not matches:
            return None
        added = rendered[len(self.text + max(matches, key=len)) :]
        if end and chat.decode(tokens[-1:], special=True) == end:
            # gpt-oss and OLMo close a reply with another token once it is no longer the last.
            return added.lstrip() if added.lstrip().startswith(end) else None
        return added


def is_surely_too_long(chat: ChatFormat, text: str, max_tokens: int) -> bool:
    """Return whether `text` is certainly over `max_tokens`, without tokenizing all of it.

    This is a cheap early check for very long texts. False does not mean that the text fits.
    """
    return len(text) > LONG_TEXT and is_oversized(
        text, max_tokens, lambda piece: len(chat.tokenize([piece], False)[0])
    )


def extend_trajectory(chat: ChatFormat, earlier: Trajectory, reply: Trajectory) -> Trajectory:
    """Append a `reply` to the `earlier` trajectory, whose tokens start the reply's prompt.

    The tokens between the two, such as an observation, are masked out of the loss.
    """
    tokens = reply.prompt_ids[len(earlier.prompt_ids) :] + reply.response_ids
    observed = range(len(earlier.response_ids), len(tokens) - len(reply.response_ids))
    versions = earlier.versions + reply.versions
    return replace(
        earlier,
        response_ids=tokens,
        logprobs=earlier.logprobs + reply.logprobs,
        text=chat.reply_text(tokens, special=True),
        finish=reply.finish,
        observed=earlier.observed.union(observed),
        later_versions=versions if len(set(versions)) > 1 else (),
        routes=earlier.routes + reply.routes[len(earlier.routes) :],
    )
