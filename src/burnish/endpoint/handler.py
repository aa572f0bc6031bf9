"""`ApiHandler`: the base class with which each API parses a request and formats its response."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from burnish.endpoint.fields import Json, to_json_text
from burnish.endpoint.protocol import ChatChoice, ChatRequest, ChatResult, RequestError

TextField = Literal["reasoning_content", "content"]


class ApiHandler(ABC):
    """Translates one request from an API's format, and then writes the response or its stream."""

    def __init__(self, request: ChatRequest, is_stream: bool, parallel_calls: bool) -> None:
        self.request, self.is_stream, self._parallel_calls = request, is_stream, parallel_calls
        self._has_started = False
        self._streamed: dict[tuple[int, TextField], str] = {}

    def respond(self, result: ChatResult) -> Json:
        """Return the body of a response that is not streamed."""
        return self._response(self._limit_calls(result))

    def stream(self, result: ChatResult, is_finished: bool) -> str:
        """Return the server-sent events for all of `result` that has not been streamed yet."""
        return self._encode(self._events(self._limit_calls(result), is_finished), is_finished)

    def stream_error(self, error: RequestError) -> str:
        """Return the event that ends a stream which has already started."""
        return self._encode([self._error_event(error)], is_finished=True)

    def _events(self, result: ChatResult, is_finished: bool) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            yield from self._start_events(result)
        for index, choice in enumerate(result.choices):
            for field, text in texts_of(choice):
                sent = self._streamed.get((index, field), "")
                # A late `<think>` tag makes the parser strip the content that came before it.
                if delta := text.removeprefix(sent if text.startswith(sent) else sent.lstrip()):
                    self._streamed[index, field] = text
                    yield from self._text_events(index, field, delta)
        if is_finished:
            yield from self._end_events(result)

    def _limit_calls(self, result: ChatResult) -> ChatResult:
        """Keep only each reply's first tool call, if the client has turned parallel calls off."""
        if self._parallel_calls:
            return result
        return ChatResult(
            [
                replace(choice, message=choice.message | {"tool_calls": calls[:1]})
                if (calls := choice.message.get("tool_calls"))
                else choice
                for choice in result.choices
            ]
        )

    def _encode(self, events: Iterable[Json], is_finished: bool) -> str:
        return "".join(
            f"event: {event['type']}\ndata: {to_json_text(event)}\n\n" for event in events
        )

    @abstractmethod
    def _response(self, result: ChatResult) -> Json: ...

    @abstractmethod
    def _start_events(self, result: ChatResult) -> Iterable[Json]: ...

    @abstractmethod
    def _text_events(self, index: int, field: TextField, delta: str) -> Iterable[Json]: ...

    @abstractmethod
    def _end_events(self, result: ChatResult) -> Iterable[Json]:
        """Return the events after all the text: tool calls, the finish reason and usage."""

    @abstractmethod
    def _error_event(self, error: RequestError) -> Json: ...


def texts_of(choice: ChatChoice) -> Iterator[tuple[TextField, str]]:
    """Yield a reply's reasoning and then its content, unless they are empty."""
    if reasoning := choice.message.get("reasoning_content"):
        yield "reasoning_content", reasoning
    if content := choice.message["content"]:
        yield "content", content
