"""An environment's episode so far: its replies and observations, as tokens."""

from collections.abc import Sequence
from dataclasses import replace

from burnish.chat.chat_format import Reply
from burnish.chat.image_parts import IMAGE_MARK
from burnish.rollout.context import TokenContext, extend_trajectory
from burnish.types import Message, Trajectory

_GAP = "\n[...]\n"


class Transcript:
    """An episode's conversation so far, as messages and as trajectories."""

    def __init__(self, context: TokenContext) -> None:
        self._chat = context.chat
        self.context = context
        """The prompt of the next reply."""
        self.trajectories: list[Trajectory] = []
        self.replies: list[Trajectory] = []

    def add_reply(self, reply: Trajectory) -> Reply:
        """Append a sampled reply to the episode's trajectories, and return it parsed."""
        tools = self.context.conversation.tools
        parsed = self._chat.parse_reply(reply.response_ids, reply.prompt_text, tools)
        self.replies.append(reply := replace(reply, text=parsed.text))
        if self.context.continues_reply:
            reply = extend_trajectory(self._chat, self.trajectories.pop(), reply)
        self.trajectories.append(reply)
        return parsed

    def observe(self, turn: Message, observations: Sequence[Message], max_tokens: int) -> None:
        """Append the last reply and its `observations` to `context`, to form the next prompt.

        `turn` is the last reply as a message. Each observation is truncated to `max_tokens`.
        """
        observations = [m | {"content": self._fit_content(m, max_tokens)} for m in observations]
        self.context = self.context.after(self.replies[-1], turn, observations)

    def _fit_content(self, message: Message, max_tokens: int) -> str:
        """Return a message's text, truncated to `max_tokens` and with special tokens escaped.

        If images split the text into pieces, the pieces get equal shares of `max_tokens`.
        """
        texts = (
            message["content"].split(IMAGE_MARK) if "images" in message else [message["content"]]
        )
        share = max(1, max_tokens // max(1, sum(map(bool, texts))))
        escape = self._chat.escape_special_tokens
        return IMAGE_MARK.join(escape(self._truncate(text, share)) for text in texts)

    def _truncate(self, text: str, max_tokens: int) -> str:
        """Keep the start and the end of a text that is over the limit."""
        text = text.encode(errors="replace").decode()  # A tokenizer refuses a lone surrogate.
        if len(text) > 200 * max_tokens:  # It would be slow to tokenize.
            text = text[: 100 * max_tokens] + text[-100 * max_tokens :]
        (tokens,) = self._chat.tokenize([text], from_start=False)
        if len(tokens) <= max_tokens:
            return text
        ends = tokens[: (max_tokens + 1) // 2], tokens[len(tokens) - max_tokens // 2 :]
        return _GAP.join(self._chat.decode(end, special=True) for end in ends)
