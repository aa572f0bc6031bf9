"""Normalizes chat messages and tool schemas from OpenAI's, Anthropic's and ShareGPT's formats.

Each function raises `ValueError` for what it cannot represent. The message completes a sentence
that starts with the value's name, as in "`messages` has a part that is not text".
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from burnish.chat.image_files import find_source
from burnish.chat.image_parts import IMAGE_MARK, place_images, without_marks
from burnish.chat.literals import is_blank, parse_literal
from burnish.chat.schema_types import declared_types
from burnish.chat.thinking import CLOSE
from burnish.types import Message, ToolCall, ToolSchema

_STANDARD_ROLES = ("user", "system", "assistant")
_ROLE_ALIASES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
ROLES = frozenset((*_STANDARD_ROLES, "tool", *_ROLE_ALIASES, *_CALL_ROLES))
"""Every known spelling of a role. A message with another role is passed on as it is."""
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""The names that datasets, chat templates and response templates give to a message's reasoning."""
_ARGUMENT_FIELDS = ("arguments", "input", "args", "parameters")
_PARAMETER_FIELDS = ("parameters", "input_schema", "inputSchema")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_CONTENT_PARTS = (
    "text input_text image image_url input_image audio input_audio document file input_file"
).split()
_NOT_MESSAGES = "should be text, or a list of messages with a role and content as text"
_NOT_TEXT = "has a part that is not text or an image"


def parse_messages(value: Any, tools: Sequence[ToolSchema] = ()) -> list[Message]:
    """Normalize a message or a list of messages, which may be written as JSON or Python text.

    `tools` are the conversation's tools. Their schemas tell which null arguments are real values.
    """
    messages: list[Message] = []
    for item in value if isinstance(value, list) else _as_list(value):
        if not isinstance(item, dict):
            raise ValueError(_NOT_MESSAGES)
        is_plain = len(item) == 2 and isinstance(item.get("content"), str)
        if is_plain and item.get("role") in _STANDARD_ROLES:
            messages.append(cast(Message, item))
            continue
        # Drop null fields. Parquet pads each message with the fields of all other messages, and
        # templates test whether a field is present.
        fields = {name: x for name, x in item.items() if isinstance(x, str) or not is_blank(x)}
        if "role" not in fields and "from" in fields:  # ShareGPT
            fields["role"], fields["content"] = fields.pop("from"), fields.pop("value", None)
        if not isinstance(fields.get("role"), str):
            raise ValueError(_NOT_MESSAGES)
        role = fields["role"].strip().lower()
        if role not in _CALL_ROLES:
            messages += _parse_message(fields | {"role": _ROLE_ALIASES.get(role, role)}, tools)
            continue
        (turn,) = _parse_message(fields | _split_call_turn(fields.get("content")), tools)
        # ShareGPT has separate turns for a reply's text and for its calls.
        has_only_calls = turn.keys() == {"role", "content", "tool_calls"}
        if has_only_calls and messages and messages[-1]["role"] == "assistant":
            before = messages.pop()
            turn = before | {
                "content": before["content"] + turn["content"],
                "tool_calls": [*before.get("tool_calls", []), *turn["tool_calls"]],
            }
        messages.append(turn)
    return messages


def parse_tools(value: Any) -> tuple[ToolSchema, ...]:
    """Normalize a list of tool schemas to OpenAI's format.

    A schema may lack the outer `{"type": "function", "function": ...}`, or be written as text.
    """
    tools = []
    for item in _as_list(value):
        schema = _remove_padding(parse_literal(item) if isinstance(item, str) else item, {})
        function = schema.get("function", schema) if isinstance(schema, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"should be a list of JSON schemas with names, but has {item!r:.80}")
        if (kind := schema.pop("type", "function")) not in ("function", "custom"):
            raise ValueError(f"has a tool of the type `{kind}`. Describe it as a function")
        ordered = {name: function.pop(name) for name in ("name", "description") if name in function}
        if name := next((name for name in _PARAMETER_FIELDS if name in function), None):
            ordered["parameters"] = _parse_object(function.pop(name), "a tool's `parameters`")
        tools.append({"type": "function", "function": ordered | function})
    return tuple(tools)


def _parse_message(fields: dict[str, Any], tools: Sequence[ToolSchema]) -> Iterator[Message]:
    """Yield any tool results among a message's parts, and then the message itself.

    Fields that are not known here are kept, because a chat template may read them.
    """
    if fields.get("audio"):
        raise ValueError(_NOT_TEXT)
    attached = [fields.pop(name, None) or [] for name in ("image", "images")]
    images = [find_source(x) for xs in attached for x in (xs if isinstance(xs, list) else [xs])]
    content, refusal = fields.pop("content", None), fields.pop("refusal", None)
    thoughts = [_to_text(fields.pop(name)) for name in REASONING_FIELDS if name in fields]
    calls = [
        *_as_list(fields.pop("tool_calls", None)),
        *_as_list(fields.pop("function_call", None)),
    ]
    if fields["role"] == "tool":
        content = _result_content(content)
    elif content is None and not (calls or refusal or images or any(thoughts)):
        raise ValueError(_NOT_MESSAGES)
    parts, has_results = [], False
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "thinking" | "reasoning"}:
                found = part.get("thinking") or part.get("reasoning") or part.get("text")
                thoughts.append(_to_text(found))
            case {"type": "tool_use"}:
                calls.append(part)
            case {"type": "tool_result"}:
                has_results = True
                found = _read_parts(_result_content(part.get("content"), part))
                result = cast(Message, {"role": "tool", **found})
                if part.get("tool_use_id"):
                    result["tool_call_id"] = part["tool_use_id"]
                yield result
            case _:
                parts.append(part)
    fields |= _read_parts([*parts, refusal])
    if images and "images" not in fields and fields["content"].count(IMAGE_MARK) == len(images):
        fields["images"] = images  # The message has been normalized before.
    elif images:
        fields |= place_images([cast(Message, fields)], images)[0]
    if "images" in fields and fields["role"] == "assistant":
        raise ValueError("has an image in the assistant's turn, but the model writes only text")
    # Some servers log the same reasoning under two names.
    if reasoning := "\n\n".join(dict.fromkeys(x for x in thoughts if x.strip())):
        fields["reasoning_content"] = reasoning
    if calls:
        fields["tool_calls"] = [_parse_call(call, tools) for call in calls]
    if (calls or reasoning) and fields["role"] != "assistant":
        raise ValueError(f"has reasoning or a tool call in a `{fields['role']}` message")
    if fields["content"] or calls or reasoning or not has_results:
        yield cast(Message, fields)


def _split_call_turn(value: Any) -> dict[str, Any]:
    """Convert the value of ShareGPT's `function_call` turn to an assistant message's fields.

    A leading `<think>` block becomes `content`, and the rest becomes `tool_calls`.
    """
    thinking = ""
    if isinstance(value, str) and not value.lstrip().startswith(("{", "[")):
        thought, close, value = value.rpartition(CLOSE)
        thinking = thought + close
    try:
        calls = _as_list(value)
    except ValueError as error:
        raise ValueError(f"has a `function_call` turn that {error}") from None
    if not calls:
        raise ValueError("has a `function_call` turn with no call")
    return {"role": "assistant", "content": thinking, "tool_calls": calls}


def _parse_call(item: Any, tools: Sequence[ToolSchema]) -> ToolCall:
    item = parse_literal(item) if isinstance(item, str) else item
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError(f"has a tool call that names no function: {item!r:.80}")
    given = (function[x] for x in _ARGUMENT_FIELDS if function.get(x) is not None)
    schemas = (t["function"].get("parameters") for t in tools if t["function"]["name"] == name)
    arguments = _remove_padding(next(given, {}), next(schemas, {}))
    arguments = _parse_object(arguments, f"a call of `{name}` with `arguments`")
    call = ToolCall(type="function", function={"name": name, "arguments": arguments})
    if not is_blank(item.get("id")):
        call["id"] = str(item["id"])
    return call


def _read_parts(content: Any) -> dict[str, Any]:
    """Convert a list of content parts to a message's `content` text, and its `images` if any."""
    runs: list[list[Any]] = [[]]
    images = []
    for part in content if isinstance(content, list) else [content]:
        # Qwen's examples leave out the part's type.
        if isinstance(part, dict) and (part.get("type") in _IMAGE_PARTS or part.get("image")):
            images.append(find_source(part))
            runs.append([])
        else:
            runs[-1].append(part)
    if not images:
        return {"content": _to_text(runs[0])}
    return {"content": IMAGE_MARK.join(map(without_marks, map(_to_text, runs))), "images": images}


def _to_text(content: Any) -> str:
    """Return the text of a string, a text part, or a list of those."""
    match content:
        case None:
            return ""
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case list():
            return _join_parts(map(_to_text, content))
        case {"type": str(kind)}:
            raise ValueError(f"{_NOT_TEXT} (its type is `{kind}`)")
    raise ValueError(_NOT_MESSAGES)


def _join_parts(texts: Iterable[str]) -> str:
    """Join a message's text parts, adding a line break if there is no whitespace between them."""
    joined: list[str] = []
    for text in filter(None, texts):
        if joined and not (joined[-1][-1].isspace() or text[0].isspace()):
            joined.append("\n")
        joined.append(text)
    return "".join(joined)


def _result_content(content: Any, holder: Any = None) -> Any:
    """Return a tool's result as text or content parts. Any other data is written as JSON.

    `holder` is the `tool_result` part that the result is in, if any.
    """
    parts = content if isinstance(content, list) else []
    has_parts = any(isinstance(x, dict) and x.get("type") in _CONTENT_PARTS for x in parts)
    if has_parts or isinstance(content, str | None):
        return content
    if any(map(_is_padded_part, (holder, content, *parts))):
        content = _remove_padding(content, {})
    return json.dumps(content, ensure_ascii=False, default=str)


def _is_padded_part(value: Any) -> bool:
    """Return whether `value` is a dict with the keys `type` and `text`, of which either is null.

    This is a sign of Parquet's null padding, which adds both keys to a tool's result when other
    messages hold text parts.
    """
    has_fields = isinstance(value, dict) and value.keys() >= {"type", "text"}
    return has_fields and None in (value["type"], value["text"])


def _as_list(value: Any) -> list[Any]:
    """Return `value` as a list, parsing it first if it is text.

    A single item becomes a list of one, and a blank value becomes an empty list.
    """
    if isinstance(value, str) and value.strip():
        value = parse_literal(value)
    if isinstance(value, list | tuple):
        return list(value)
    return [] if is_blank(value) else [value]


def _parse_object(value: Any, subject: str) -> dict[str, Any]:
    try:
        parsed = parse_literal(value.strip() or "{}") if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError(f"has {subject} that should be a JSON object, not {value!r:.80}")
    return parsed


def _remove_padding(value: Any, schema: Any) -> Any:
    """Copy a JSON value, dropping each null field unless `schema` requires it or allows null.

    Parquet pads each object with the fields of all other rows' objects, as nulls, and the padding
    survives conversion to other formats. pandas also turns padded integers into floats, so a whole
    float becomes an integer where `schema` declares one.

    If `value` is itself a schema that allows null, its `"default": null` is kept too.
    """
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, dict):
        required, properties = schema.get("required"), schema.get("properties")
        required = required if isinstance(required, list) else []
        properties = properties if isinstance(properties, dict) else {}
        return {
            name: _remove_padding(item, properties.get(name))
            for name, item in value.items()
            if item is not None
            or name in required
            or "null" in declared_types(properties.get(name))
            or (name == "default" and "null" in declared_types(value))
        }
    if isinstance(value, list):
        return [_remove_padding(item, schema.get("items")) for item in value]
    if isinstance(value, float):
        is_integer = value.is_integer() and schema.get("type") == "integer"
        return int(value) if is_integer else float(value)
    return value
