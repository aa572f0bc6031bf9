"""Turns a client's request into the conversation that the model sees, in training and serving."""

from burnish.chat.chat_format import ChatFormat, with_system_prompt
from burnish.chat.renderer import Conversation
from burnish.endpoint.protocol import ChatRequest, RequestError
from burnish.types import Message, TokenIds


def build_conversation(
    chat: ChatFormat, request: ChatRequest, system_prompt: str | None = None
) -> Conversation:
    """Return the request's conversation.

    If it has no system message, it gets `system_prompt`, or else the run's system prompt. Special
    tokens in user messages and tool results are escaped, so that they cannot start a new turn.
    """

    def escape(message: Message) -> Message:
        if message["role"] in ("system", "assistant"):
            return message
        return message | {"content": chat.escape_special_tokens(message["content"])}

    system = chat.system_prompt if system_prompt is None else system_prompt
    messages = with_system_prompt(list(map(escape, request.messages)), system)
    return Conversation(messages, request.tools, "The request", request.thinking)


def check_vocabulary(prompt: TokenIds, vocab_size: int) -> None:
    """Refuse a prompt that the model cannot read. A tokenizer may have tokens with no embedding."""
    if not prompt or max(prompt) >= vocab_size:
        problem = "The prompt is empty, or has a token that is not in the model's vocabulary."
        raise RequestError(problem, param="messages")
