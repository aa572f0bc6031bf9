"""OpenAI's Responses API, `/v1/responses`."""

# ruff: noqa: RUF012  (Pydantic copies the defaults of a model.)

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from burnish.endpoint.chat_completions import NO_TOP_LOGPROBS, NO_VERBOSITY, OPENAI_IGNORED
from burnish.endpoint.fields import (
    UNCONSTRAINED,
    Body,
    Json,
    MaxTokens,
    Unsupported,
    read_messages,
    read_tools,
    refuse,
    to_json_text,
)
from burnish.endpoint.handler import ApiHandler, TextField
from burnish.endpoint.protocol import ChatRequest, ChatResult, RequestError
from burnish.endpoint.response_store import ResponseStore, item_id

_INCLUDE_LOGPROBS = "message.output_text.logprobs"


class _ResponseBody(Body):
    ignored = OPENAI_IGNORED | {"stream_options", "max_tool_calls", "client_metadata"}
    unsupported = {
        "background": Unsupported([False], "a response is returned to the request that makes it"),
        "conversation": Unsupported([], "use `previous_response_id`"),
        "prompt": Unsupported([], "there are no stored prompts"),
        "context_management": Unsupported([[]], "the server does not compact a conversation"),
        "truncation": Unsupported(["disabled"], "the server does not shorten a conversation"),
        "top_logprobs": NO_TOP_LOGPROBS,
    }

    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: MaxTokens | None = None
    reasoning: Json = {}
    text: Json = {}
    include: list[str] = []


class ResponsesHandler(ApiHandler):
    """One request to `/v1/responses`.

    Without streaming, the stream events are still generated, and the last one holds the response.
    """

    def __init__(self, given: Json, model: str, store: ResponseStore) -> None:
        self._body = body = _ResponseBody.parse(given)
        Unsupported([{"type": "text"}], UNCONSTRAINED).check("text.format", body.text.get("format"))
        NO_VERBOSITY.check("text.verbosity", body.text.get("verbosity"))
        if _INCLUDE_LOGPROBS in body.include:
            raise refuse("include", _INCLUDE_LOGPROBS, "use `logprobs` in /v1/chat/completions")
        items = (
            [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        )
        self._input = store.history(body.previous_response_id) + list(map(store.resolve, items))
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        effort = body.reasoning.get("effort")
        request = ChatRequest(
            read_messages(system + _to_messages(self._input), "input"),
            read_tools(body.tools, body.tool_choice),
            max_tokens=body.max_output_tokens,
            thinking=None if effort is None else effort != "none",
            **body.sampling_params(),
        )
        super().__init__(request, body.stream, body.parallel_tool_calls)
        self._id, self._created = f"resp_{secrets.token_hex(12)}", int(time.time())
        self._model, self._store = model, store
        self._output: list[Json] = []
        self._open_field: TextField | None = None
        """The kind of text in the last output item, while that item is not finished."""
        self._open_text = ""
        self._sequence_numbers = itertools.count()

    def _response(self, result: ChatResult) -> Json:
        *_, last = self._events(result, is_finished=True)
        return last["response"]

    def _start_events(self, result: ChatResult) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._snapshot("in_progress"))

    def _text_events(self, index: int, field: TextField, delta: str) -> Iterator[Json]:
        if field != self._open_field:
            yield from self._finish_text("completed")
            self._open_field, self._open_text = field, ""
            if field == "content":
                yield self._add_item("msg", type="message", role="assistant", content=[])
            else:
                yield self._add_item("rs", type="reasoning", summary=[], content=[])
            yield self._part_event("content_part.added", part=self._open_part())
        self._open_text += delta
        yield self._text_event("delta", delta=delta)

    def _end_events(self, result: ChatResult) -> Iterator[Json]:
        (choice,) = result.choices
        calls = choice.message.get("tool_calls", ())
        status = "incomplete" if choice.finish == "length" else "completed"
        if not self._output and not calls:  # An empty reply must still be a turn in the history.
            yield from self._text_events(0, "content", "")
        yield from self._finish_text("completed" if calls else status)
        for call in calls:
            name, arguments = call["function"]["name"], to_json_text(call["function"]["arguments"])
            yield self._add_item(
                "fc", type="function_call", call_id=call["id"], name=name, arguments=""
            )
            yield self._item_event("function_call_arguments.delta", delta=arguments)
            yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
            yield self._finish_item(arguments=arguments, status="completed")
        if self._body.store:
            self._store.add(self._id, self._input, self._output)
        ending = {
            "usage": _usage(result),
            "incomplete_details": None
            if status == "completed"
            else {"reason": "max_output_tokens"},
        }
        yield self._event(status, response=self._snapshot(status) | ending)

    def _error_event(self, error: RequestError) -> Json:
        failure = {"error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._snapshot("failed") | failure)

    def _finish_text(self, status: str) -> Iterator[Json]:
        if self._open_field:
            yield self._text_event("done", text=self._open_text)
            yield self._part_event("content_part.done", part=self._open_part())
            yield self._finish_item(content=[self._open_part()], status=status)

    def _open_part(self) -> Json:
        if self._open_field == "content":
            return {
                "type": "output_text",
                "text": self._open_text,
                "annotations": [],
                "logprobs": [],
            }
        return {"type": "reasoning_text", "text": self._open_text}

    def _add_item(self, prefix: str, **fields: Any) -> Json:
        index = len(self._output)
        item = {"id": item_id(prefix, self._id, index), "status": "in_progress", **fields}
        self._output.append(item)
        return self._event("output_item.added", output_index=index, item=item)

    def _finish_item(self, **fields: Any) -> Json:
        self._output[-1] = item = self._output[-1] | fields
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _text_event(self, stage: str, **fields: Any) -> Json:
        if self._open_field == "content":
            return self._part_event(f"output_text.{stage}", logprobs=[], **fields)
        return self._part_event(f"reasoning_text.{stage}", **fields)

    def _part_event(self, kind: str, **fields: Any) -> Json:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        index = len(self._output) - 1
        return self._event(kind, item_id=self._output[index]["id"], output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        number = next(self._sequence_numbers)
        return {"type": f"response.{kind}", "sequence_number": number, **fields}

    def _snapshot(self, status: str) -> Json:
        body = self._body
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": list(self._output),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id,
            "tool_choice": body.tool_choice,
            "tools": [
                {"type": "function", "parameters": None, "strict": False, **tool["function"]}
                for tool in self.request.tools
            ],
        }


def _to_messages(items: list[Json]) -> list[Json]:
    """Convert input items to chat messages, merging one reply's reasoning, text and tool calls."""
    messages: list[Json] = []
    for item in items:
        match item.get("type") or "message":
            case "reasoning":
                message = {
                    "role": "assistant",
                    "reasoning": item.get("content") or item.get("summary"),
                }
            case "message":
                message = {"role": item.get("role"), "content": item.get("content")}
            case "function_call":
                message = {"role": "assistant", "tool_calls": [item | {"id": item.get("call_id")}]}
            case "function_call_output":
                message = {
                    "role": "tool",
                    "tool_call_id": item.get("call_id"),
                    "content": item.get("output"),
                }
            case kind:
                reason = "an item must be a message, reasoning, a function call or its output"
                raise refuse("input", {"type": kind}, reason)
        if messages and _continues_reply(messages[-1], message):
            calls = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
            message = messages.pop() | message | {"tool_calls": calls}
        messages.append(message)
    return messages


def _continues_reply(previous: Json, message: Json) -> bool:
    """Return whether `message` belongs to the same assistant reply as `previous`.

    A reply has at most one reasoning item, which comes first, and at most one message item.
    """
    is_second_text = "content" in previous and "content" in message
    are_replies = previous["role"] == message["role"] == "assistant"
    return are_replies and "reasoning" not in message and not is_second_text


def _usage(result: ChatResult) -> Json:
    prompt, sampled = len(result.prompt_ids), result.sampled_tokens
    return {
        "input_tokens": prompt,
        "output_tokens": sampled,
        "total_tokens": prompt + sampled,
        # The format requires these details, which are not counted.
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
