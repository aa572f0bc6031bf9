"""Anthropic's Messages API, `/v1/messages`."""

# ruff: noqa: RUF012  (Pydantic copies the defaults of a model.)

import secrets
from collections.abc import Iterator
from typing import Any

from burnish.endpoint.errors import anthropic_error
from burnish.endpoint.fields import (
    UNCONSTRAINED,
    Body,
    Json,
    MaxTokens,
    StopStrings,
    Unsupported,
    read_messages,
    read_tools,
    to_json_text,
)
from burnish.endpoint.handler import ApiHandler, TextField, texts_of
from burnish.endpoint.protocol import ChatChoice, ChatRequest, ChatResult, RequestError
from burnish.types import ToolCall

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"
"""A dummy signature for thinking blocks. Clients send back only the blocks that have one."""
_NO_SERVER_TOOLS = "the server runs no tools"


class _MessageBody(Body):
    ignored = frozenset(
        "cache_control diagnostics inference_geo metadata service_tier speed".split()
    )
    unsupported = {
        "output_format": Unsupported([], UNCONSTRAINED),
        "container": Unsupported([], _NO_SERVER_TOOLS),
        "mcp_servers": Unsupported([[]], _NO_SERVER_TOOLS),
        "context_management": Unsupported(
            [{}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}],
            "the server does not edit a conversation",
        ),
    }

    messages: list[Json]
    system: str | list[Json] = ""
    tool_choice: Json = {"type": "auto"}
    max_tokens: MaxTokens | None = None
    stop_sequences: StopStrings = []
    thinking: Json = {}
    output_config: Json = {}


class MessagesHandler(ApiHandler):
    """One request to `/v1/messages`."""

    def __init__(self, given: Json, model: str) -> None:
        body = _MessageBody.parse(given)
        Unsupported([], UNCONSTRAINED).check(
            "output_config.format", body.output_config.get("format")
        )
        system = [{"role": "system", "content": body.system}] if body.system else []
        request = ChatRequest(
            read_messages(system + list(map(_adapt_message, body.messages)), "messages"),
            read_tools(body.tools, body.tool_choice.get("type")),
            stop=tuple(filter(None, body.stop_sequences)),
            max_tokens=body.max_tokens,
            thinking=body.thinking.get("type") != "disabled" if body.thinking else None,
            **body.sampling_params(),
        )
        super().__init__(
            request, body.stream, not body.tool_choice.get("disable_parallel_tool_use")
        )
        identifier = f"msg_{secrets.token_hex(12)}"
        self._header = {"id": identifier, "type": "message", "role": "assistant", "model": model}
        self._index = -1
        """The index of the last content block that was streamed."""
        self._open_field: TextField | None = None

    def _response(self, result: ChatResult) -> Json:
        (choice,) = result.choices
        texts = [_text_block(field, text) for field, text in texts_of(choice)]
        calls = list(map(_call_block, choice.message.get("tool_calls", ())))
        content = texts + calls or [_text_block("content", "")]
        return self._header | {"content": content, "usage": _usage(result)} | _ending(choice)

    def _start_events(self, result: ChatResult) -> Iterator[Json]:
        usage = _usage(result) | {"output_tokens": 0}
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._header | message}

    def _text_events(self, index: int, field: TextField, delta: str) -> Iterator[Json]:
        if field != self._open_field:
            yield from self._finish_text()
            self._open_field = field
            yield self._start_block(_text_block(field, "", signature=""))
        kind = "text" if field == "content" else "thinking"
        yield self._block_event("delta", delta={"type": f"{kind}_delta", kind: delta})

    def _end_events(self, result: ChatResult) -> Iterator[Json]:
        (choice,) = result.choices
        calls = choice.message.get("tool_calls", ())
        if not self._open_field and not calls:
            yield from self._text_events(0, "content", "")
        yield from self._finish_text()
        for block in map(_call_block, calls):
            delta = {"type": "input_json_delta", "partial_json": to_json_text(block["input"])}
            yield self._start_block(block | {"input": {}})
            yield self._block_event("delta", delta=delta)
            yield self._block_event("stop")
        yield {"type": "message_delta", "delta": _ending(choice), "usage": _usage(result)}
        yield {"type": "message_stop"}

    def _error_event(self, error: RequestError) -> Json:
        return anthropic_error(error)

    def _finish_text(self) -> Iterator[Json]:
        if self._open_field == "reasoning_content":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield self._block_event("delta", delta=delta)
        if self._open_field:
            yield self._block_event("stop")

    def _start_block(self, block: Json) -> Json:
        self._index += 1
        return self._block_event("start", content_block=block)

    def _block_event(self, stage: str, **fields: Any) -> Json:
        return {"type": f"content_block_{stage}", "index": self._index, **fields}


def _adapt_message(message: Json) -> Json:
    content = message.get("content")
    blocks = list(map(_adapt_block, content)) if isinstance(content, list) else content
    return {"role": message.get("role"), "content": blocks}


def _adapt_block(block: Any) -> Any:
    match block:
        case {"type": "tool_use", "input": dict(arguments)}:
            # Pass it as text, or `parse_messages` would drop its nulls as Parquet padding.
            return block | {"input": to_json_text(arguments)}
        case {"type": "tool_result", "content": []}:
            return block | {"content": ""}
    return block


def _text_block(field: TextField, text: str, signature: str = _SIGNATURE) -> Json:
    if field == "content":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": signature}


def _call_block(call: ToolCall) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _ending(choice: ChatChoice) -> Json:
    stop_string = choice.stop_string if choice.finish == "stop" else None
    reason = "stop_sequence" if stop_string else _STOP_REASONS[choice.finish]
    return {"stop_reason": reason, "stop_sequence": stop_string}


def _usage(result: ChatResult) -> Json:
    return {"input_tokens": len(result.prompt_ids), "output_tokens": result.sampled_tokens}
