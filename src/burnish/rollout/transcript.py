"""Builds a multi-turn episode's token sequence from replies and observations.

Sampled tokens are kept exactly as they were sampled, and are not tokenized again unless the chat
template rewrites the history.
"""

from collections.abc import Sequence
from dataclasses import replace

from burnish.chat.chat_format import ChatFormat
from burnish.chat.thinking import whole_reply
from burnish.types import Message, TokenIds, Trajectory

_GAP = "\n[...]\n"


class Transcript:
    """An episode's conversation so far, as messages and as trajectories."""

    def __init__(self, chat: ChatFormat, prompt: list[Message], origin: str) -> None:
        self._chat = chat
        self._origin = origin
        self._messages = chat.opening(prompt)
        self._rendered = chat.render(self._messages, origin)
        (self.context,) = chat.tokenize([self._rendered])
        """The prompt of the next reply."""
        self.continues = 0
        """How much of `context` is the last trajectory. With 0, the next reply starts another."""
        self.trajectories: list[Trajectory] = []
        self.replies: list[Trajectory] = []

    def add_reply(self, reply: Trajectory) -> None:
        self.replies.append(reply)
        if not self.continues:
            self.trajectories.append(reply)
            return
        earlier = self.trajectories.pop()
        tokens = reply.prompt_ids[len(earlier.prompt_ids) :] + reply.response_ids
        observed = range(len(earlier.response_ids), len(tokens) - len(reply.response_ids))
        versions = earlier.versions + reply.versions
        whole = replace(
            earlier,
            response_ids=tokens,
            logprobs=earlier.logprobs + reply.logprobs,
            text=self._chat.reply_text(tokens, special=True),
            finish=reply.finish,
            observed=earlier.observed.union(observed),
            later_versions=versions if len(set(versions)) > 1 else (),
            routes=earlier.routes + reply.routes[len(earlier.routes) :],
        )
        self.trajectories.append(whole)

    def observe(self, observations: Sequence[Message], most_tokens: int) -> None:
        """Put these after the last reply. `most_tokens` is for each."""
        chat, reply, before = self._chat, self.replies[-1], self._rendered
        said = chat.reply_text(reply.response_ids, special=True)
        told = chat.told(
            [m | {"content": self._cut(m["content"], most_tokens)} for m in observations]
        )
        self._messages = [
            *self._messages,
            {"role": "assistant", "content": whole_reply(said, before)},
            *told,
        ]
        self._rendered = chat.render(self._messages, self._origin)
        if chat.tokenizer.chat_template:
            added = _what_follows(self._rendered, before, said)
        else:
            added = f"\n\n{chat.render(told, self._origin)}\n\n"
        if added is None:
            (self.context,), self.continues = chat.tokenize([self._rendered]), 0
            return
        # With the token that closes the turn, since some tokenizers treat a text's start apart.
        (tokens,) = chat.tokenize([added], from_start=False)
        sampled: TokenIds = reply.prompt_ids + reply.response_ids
        closed = sampled[-1] in chat.end_tokens and tokens[:1] == sampled[-1:]
        self.context, self.continues = sampled + tokens[closed:], len(sampled)

    def _cut(self, text: str, most: int) -> str:
        text = text.encode(errors="replace").decode()  # a tokenizer refuses half of a pair
        if len(text) > 200 * most:  # so long that it would be slow to tokenise
            text = text[: 100 * most] + text[-100 * most :]
        (tokens,) = self._chat.tokenize([text], from_start=False)
        if len(tokens) <= most:
            return text
        ends = tokens[: (most + 1) // 2], tokens[len(tokens) - most // 2 :]
        return _GAP.join(self._chat.decode(end, special=True) for end in ends)


def _what_follows(rendered: str, before: str, said: str) -> str | None:
    """None if the template has rewritten the reply or its past. Trimming it is no rewrite."""
    for form in (said, said.rstrip(), said.strip()):
        if rendered.startswith(before + form):
            return rendered[len(before + form) :]
    return None
