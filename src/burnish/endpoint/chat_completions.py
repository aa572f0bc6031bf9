"""OpenAI's Chat Completions API, `/v1/chat/completions`, with vLLM's fields for token ids."""

# ruff: noqa: RUF012  (Pydantic copies the defaults of a model.)

import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from burnish.chat.templates import THINKING_SWITCHES
from burnish.endpoint.errors import openai_error
from burnish.endpoint.fields import (
    UNCONSTRAINED,
    Body,
    Json,
    MaxTokens,
    StopStrings,
    Unsupported,
    read_messages,
    read_tools,
    refuse,
    to_json_text,
)
from burnish.endpoint.handler import ApiHandler, TextField
from burnish.endpoint.protocol import ChatChoice, ChatRequest, ChatResult, RequestError

OPENAI_IGNORED = frozenset(
    "metadata prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier "
    "service_tier user".split()
)
NO_TOP_LOGPROBS = Unsupported([0], "only the sampled token's log-prob is recorded")
NO_VERBOSITY = Unsupported(["medium"], "the model has no such setting")
_NO_PENALTY = "only `temperature`, `top_p` and `top_k` can change the distribution"


class _CompletionBody(Body):
    ignored = OPENAI_IGNORED | {"store", "prediction", "cache_salt"}
    unsupported = {
        "frequency_penalty": Unsupported([0], _NO_PENALTY),
        "presence_penalty": Unsupported([0], _NO_PENALTY),
        "repetition_penalty": Unsupported([1], _NO_PENALTY),
        "min_p": Unsupported([0], _NO_PENALTY),
        "logit_bias": Unsupported([{}], _NO_PENALTY),
        "response_format": Unsupported([{"type": "text"}], UNCONSTRAINED),
        "top_logprobs": NO_TOP_LOGPROBS,
        "modalities": Unsupported([["text"]], "the model writes only text"),
        "verbosity": NO_VERBOSITY,
        "functions": Unsupported([[]], "it is deprecated. Use `tools`"),
    }

    messages: list[Json]
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    n: int = Field(1, ge=1, le=128)
    stop: Annotated[StopStrings, BeforeValidator(lambda x: [x] if isinstance(x, str) else x)] = []
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    seed: int | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    stream_options: Json = {}
    logprobs: bool = False
    return_token_ids: bool = False

    def thinking(self) -> bool | None:
        thinking = None if self.reasoning_effort is None else self.reasoning_effort != "none"
        for name, value in self.chat_template_kwargs.items():
            if name not in THINKING_SWITCHES or not isinstance(value, bool):
                reason = "a request can only turn `enable_thinking` on or off"
                raise refuse("chat_template_kwargs", {name: value}, reason)
            thinking = value
        return thinking


class ChatCompletionsHandler(ApiHandler):
    """One request to `/v1/chat/completions`."""

    def __init__(self, given: Json, model: str) -> None:
        self._body = body = _CompletionBody.parse(given)
        request = ChatRequest(
            read_messages(body.messages, "messages"),
            read_tools(body.tools, body.tool_choice),
            n=body.n,
            stop=tuple(filter(None, body.stop)),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            seed=body.seed,
            thinking=body.thinking(),
            **body.sampling_params(),
        )
        super().__init__(request, body.stream, body.parallel_tool_calls)
        identifier = f"chatcmpl-{secrets.token_hex(12)}"
        self._header = {"id": identifier, "created": int(time.time()), "model": model}

    def _response(self, result: ChatResult) -> Json:
        choices = [
            {"index": index, "message": _message(choice), **self._ending(choice)}
            for index, choice in enumerate(result.choices)
        ]
        response = {"object": "chat.completion", "choices": choices, "usage": _usage(result)}
        return self._header | response | self._prompt_ids(result)

    def _start_events(self, result: ChatResult) -> Iterator[Json]:
        for index in range(len(result.choices)):
            chunk = self._chunk(index, {"role": "assistant", "content": ""})
            yield chunk if index else chunk | self._prompt_ids(result)

    def _text_events(self, index: int, field: TextField, delta: str) -> Iterator[Json]:
        yield self._chunk(index, {field: delta})

    def _end_events(self, result: ChatResult) -> Iterator[Json]:
        for index, choice in enumerate(result.choices):
            for number, call in enumerate(_message(choice).get("tool_calls", ())):
                yield self._chunk(index, {"tool_calls": [{"index": number, **call}]})
            yield self._chunk(index, {}, **self._ending(choice))
        if self._body.stream_options.get("include_usage"):
            yield self._chunk(0, {}) | {"choices": [], "usage": _usage(result)}

    def _error_event(self, error: RequestError) -> Json:
        return openai_error(error)

    def _encode(self, events: Iterable[Json], is_finished: bool) -> str:
        text = "".join(f"data: {to_json_text(event)}\n\n" for event in events)
        return f"{text}data: [DONE]\n\n" if is_finished else text

    def _chunk(self, index: int, delta: Json, **ending: Any) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | ending
        return self._header | {"object": "chat.completion.chunk", "choices": [choice]}

    def _prompt_ids(self, result: ChatResult) -> Json:
        return {"prompt_token_ids": result.prompt_ids} if self._body.return_token_ids else {}

    def _ending(self, choice: ChatChoice) -> Json:
        """Return the fields of a choice that are known once it has finished."""
        logprobs = (
            {"content": _token_logprobs(choice), "refusal": None} if self._body.logprobs else None
        )
        ending = {
            "logprobs": logprobs,
            "finish_reason": choice.finish,
            "stop_reason": choice.stop_string,
        }
        token_ids = {"token_ids": choice.trajectory.response_ids}
        return ending | token_ids if self._body.return_token_ids else ending


def _token_logprobs(choice: ChatChoice) -> list[Json]:
    """Return a `logprobs` entry for each sampled token, including reasoning, tool calls and EOS."""
    texts = map(choice.decode_token, choice.trajectory.response_ids)
    return [
        {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for text, logprob in zip(texts, choice.trajectory.logprobs, strict=True)
    ]


def _message(choice: ChatChoice) -> Json:
    message: Json = {**choice.message, "refusal": None}
    if calls := choice.message.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {
                **call,
                "function": {
                    **call["function"],
                    "arguments": to_json_text(call["function"]["arguments"]),
                },
            }
            for call in calls
        ]
    return message


def _usage(result: ChatResult) -> Json:
    prompt, sampled = len(result.prompt_ids), result.sampled_tokens
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
