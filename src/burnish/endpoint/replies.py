"""Converts a sampled reply to the message that a client receives."""

import hashlib
import json
from collections.abc import Sequence

from burnish.chat.chat_format import ChatFormat, Reply
from burnish.chat.literals import parse_literal
from burnish.chat.thinking import CLOSE, OPEN, whole_reply
from burnish.chat.tool_calls import ParsedCall
from burnish.endpoint.protocol import ChatChoice
from burnish.types import Message, Trajectory


def build_choice(
    chat: ChatFormat,
    trajectory: Trajectory,
    reply: Reply,
    stop: Sequence[str],
    call_id_seed: str,
    is_live: bool = False,
) -> ChatChoice:
    """Separate a reply's reasoning, content and tool calls, and cut its text at a stop string.

    `reply` is the parsed `trajectory`. The same `call_id_seed` gives the calls the same ids.
    `is_live` means that the text is streamed as it is sampled, so text that was sent as content
    cannot later become reasoning.
    """
    text = chat.reply_text(trajectory.response_ids, special=True)
    stop_string = None
    if found := [(text.find(x), x) for x in stop if x in text]:
        start, stop_string = min(found)
        text = text[:start]

    calls = [call for call in reply.calls if _is_valid(call)]
    if is_live and _closes_unopened_block(chat, whole_reply(text, trajectory.prompt_text)):
        reasoning, content = "", text
    else:
        reasoning, content = _split_text(chat, text, trajectory.prompt_text, calls)
    if calls:  # Otherwise no call was taken out of the content.
        malformed = (_as_text(call) for call in reply.calls if not _is_valid(call))
        content = "\n".join(filter(None, [content, *malformed]))

    special_tokens = chat.features.special_tokens
    message = Message(role="assistant", content=special_tokens.sub("", content))
    if reasoning := special_tokens.sub("", reasoning).strip():
        message["reasoning_content"] = reasoning
    for number, call in enumerate(calls):
        digest = hashlib.sha256(f"{call_id_seed}/{number}".encode()).hexdigest()
        message.setdefault("tool_calls", []).append(
            call.as_tool_call() | {"id": f"call_{digest[:24]}"}
        )
    is_cut_off = trajectory.finish == "length" and stop_string is None
    return ChatChoice(
        message,
        "length" if is_cut_off else "tool_calls" if calls else "stop",
        trajectory,
        stop_string,
        lambda token: chat.decode([token], special=True),
    )


def _closes_unopened_block(chat: ChatFormat, text: str) -> bool:
    """Return whether a `</think>` follows text that no `<think>` has marked as reasoning."""
    before, close, _ = text.partition(CLOSE)
    is_think = chat.features.parser.reasoning_format.is_think
    return bool(is_think and close and before.strip() and OPEN not in before)


def _split_text(
    chat: ChatFormat, text: str, prompt_text: str, calls: Sequence[ParsedCall]
) -> tuple[str, str]:
    """Split a reply's text into its reasoning and its content.

    If `calls` is not empty, the text of all tool calls is removed from the content.
    """
    parser = chat.features.parser
    has_think_block = OPEN in whole_reply(text, prompt_text) or CLOSE in text
    if parser.uses_only_think_tags and not calls and not has_think_block:
        return "", text
    tools = [{"type": "function", "function": {"name": call.name}} for call in calls]
    (tokens,) = chat.tokenize([text], from_start=False)
    reasoning, content, _ = parser.parse(tokens, prompt_text, tools)
    return reasoning, content.strip() if reasoning or calls or has_think_block else content


def _is_valid(call: ParsedCall) -> bool:
    """Return whether a tool call is well formed, with arguments that a client can send back.

    The arguments are checked again here because Python's JSON parser accepts NaN, infinity and very
    deep nesting, which clients may not.
    """
    try:
        parse_literal(json.dumps(call.arguments, allow_nan=False))
    except ValueError:
        return False
    return not call.problem


def _as_text(call: ParsedCall) -> str:
    """Format a malformed tool call as text, to include in the reply's content.

    It uses `<tool_call>` tags, because the model's own markers may be special tokens, which are
    removed from the content.
    """
    body = call.arguments.get("text", "") if call.problem else json.dumps(call.arguments)
    return f"<tool_call>{'' if call.name == 'unknown' else call.name}{body}</tool_call>"
