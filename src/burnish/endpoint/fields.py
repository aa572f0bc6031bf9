"""Validates a request body. Each field is either supported, safely ignored, or refused."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, NamedTuple, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from burnish.chat.image_parts import load_images
from burnish.chat.messages import parse_messages, parse_tools
from burnish.endpoint.protocol import RequestError
from burnish.types import Message, ToolSchema

Json = dict[str, Any]
MaxTokens = Annotated[int, Field(ge=1)]
StopStrings = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=64)]

UNCONSTRAINED = "sampling cannot be constrained to a format. Describe the format in the prompt"
_ROLES = ("system", "user", "assistant", "tool")
_MESSAGE_FIELDS = Message.__annotations__.keys() - {"weight"}


class Unsupported(NamedTuple):
    """A field that is accepted only with a value that has no effect."""

    neutral: Sequence[Any]
    reason: str

    def check(self, name: str, value: Any) -> None:
        if value is not None and value not in self.neutral:
            raise refuse(name, value, self.reason)


class Body(BaseModel):
    """The fields that every API has. A subclass adds those of one API."""

    model_config = ConfigDict(extra="forbid")
    ignored: ClassVar[frozenset[str]]
    unsupported: ClassVar[Mapping[str, Unsupported]]

    model: str = ""
    stream: bool = False
    tools: list[Json] = []
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)

    @classmethod
    def parse(cls, body: Json) -> Self:
        """Validate a body. A null means the same as a missing field."""
        given = {name: x for name, x in body.items() if x is not None and name not in cls.ignored}
        for name in sorted(given.keys() & cls.unsupported.keys()):
            cls.unsupported[name].check(name, given.pop(name))
        try:
            return cls.model_validate(given)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            name = str(error["loc"][0])
            if error["type"] == "extra_forbidden":
                message = f"`{name:.80}` is not a field that this server knows. Leave it out."
                raise RequestError(message, code="unknown_parameter", param=name) from None
            message = f"`{name}` is not valid: {error['msg']}."
            raise RequestError(message, code="invalid_value", param=name) from None

    def sampling_params(self) -> Json:
        """Return `temperature`, `top_p` and `top_k` as keyword arguments for a `ChatRequest`.

        A `top_k` of -1 becomes 0. Both mean no limit.
        """
        top_k = None if self.top_k is None else max(self.top_k, 0)
        return {"temperature": self.temperature, "top_p": self.top_p, "top_k": top_k}


def refuse(name: str, value: Any, reason: str) -> RequestError:
    """Return the error for a value that cannot be honored."""
    message = f"`{name}` cannot be {to_json_text(value):.80}: {reason}."
    return RequestError(message, code="unsupported_value", param=name)


def to_json_text(value: Any) -> str:
    return to_json(value).decode()


def read_messages(messages: list[Json], name: str) -> list[Message]:
    """Normalize the messages of the field `name`, and drop what clients add for their own use."""
    with _reporting_errors_in(name):
        parsed = parse_messages(
            [m | {"content": ""} if m.get("content") in (None, []) else m for m in messages]
        )
        if not parsed:
            raise ValueError("has no message")
        if unknown := [m["role"] for m in parsed if m["role"] not in _ROLES]:
            raise ValueError(f"has a message with the unknown role `{unknown[0]:.80}`")
        if parsed[-1]["role"] == "assistant":
            raise ValueError("ends with an assistant message, and a reply cannot be prefilled")
        kept = [{key: x for key, x in m.items() if key in _MESSAGE_FIELDS} for m in parsed]
        if not all(
            isinstance(m.get(key, ""), str) for m in kept for key in ("name", "tool_call_id")
        ):
            raise ValueError("has a `name` or `tool_call_id` that is not a string")
        try:
            to_json([m.get("tool_calls") for m in kept])
        except PydanticSerializationError:  # No tokenizer would take it.
            raise ValueError("has a tool call with a lone surrogate in its arguments") from None
        return load_images(cast(list[Message], kept), folder=None)


def read_tools(tools: list[Json], choice: Any) -> tuple[ToolSchema, ...]:
    """Return the tools that the model is offered, given the request's `tool_choice`.

    Only a name, a description and parameters are kept, so a tool has one form in all APIs.
    """
    if choice not in ("auto", "none"):
        raise refuse("tool_choice", choice, 'the model cannot be forced to call a tool. Use "auto"')
    functions = []
    for tool in tools:
        kind = tool.get("type") or "function"
        # Anthropic's "custom" tools are functions. OpenAI's take free text, and have no schema.
        if kind != "function" and (kind != "custom" or "input_schema" not in tool):
            raise refuse("tools", {"type": kind}, "only function tools are supported")
        given = tool["function"] if isinstance(tool.get("function"), dict) else tool
        function = {name: given.get(name) for name in ("name", "description")}
        if schema := given.get("parameters", given.get("input_schema")):
            # Pass it as text, or `parse_tools` would drop its nulls as Parquet padding.
            function["parameters"] = to_json_text(schema)
        functions.append(function)
    with _reporting_errors_in("tools"):
        return parse_tools(functions) if choice == "auto" else ()


@contextmanager
def _reporting_errors_in(name: str) -> Iterator[None]:
    """Report a `ValueError` of `chat.messages` as an error in the field `name`."""
    try:
        yield
    except ValueError as error:
        raise RequestError(f"`{name}` {error}.", code="invalid_value", param=name) from None
