"""The tool-call parser: finds calls in a model's text, in the formats of common chat templates."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>]*)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]*)>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL)
_NAMED = re.compile(r"\s*(\w+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)
_UNREADABLE = 'a call should be JSON like {"name": "...", "arguments": {...}}'

_loads = json.JSONDecoder(strict=False).decode  # code comes with raw line breaks


class ToolCall(NamedTuple):
    """One parsed tool call."""

    name: str
    arguments: dict[str, Any]
    problem: str | None = None
    """Why it could not be read."""
    all_text: bool = False
    """Whether its form has no types, so that a value may be JSON in disguise."""


def parse_tool_calls(text: str) -> list[ToolCall]:
    """Parse Hermes or Qwen `<tool_call>` tags, Mistral's `[TOOL_CALLS]`, or Llama's bare JSON."""
    if "<tool_call>" in text:
        return [call for body in _TAGGED.findall(text) for call in _read(body)]
    if "[TOOL_CALLS]" in text:
        return [call for body in text.split("[TOOL_CALLS]")[1:] for call in _read(body)]
    bare = text.strip().removeprefix("<|python_tag|>")
    if bare.startswith("{") and re.search(r'"(?:parameters|arguments)"\s*:', bare):
        return [call for call in _read(bare) if not call.problem]
    return []


def describe_tools(schemas: Sequence[dict[str, Any]]) -> str:
    """Describe the tools for the system prompt, for templates with no supported tool format."""
    listed = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
    return (
        f"You can use these tools:\n<tools>\n{listed}\n</tools>\nTo use one, write:\n"
        '<tool_call>{"name": "NAME", "arguments": {...}}</tool_call>'
    )


def _read(body: str) -> list[ToolCall]:
    if function := _FUNCTION.fullmatch(body):
        return [ToolCall(function[1], dict(_PARAMETER.findall(function[2])), all_text=True)]
    try:
        named = _NAMED.fullmatch(body)
        found = {"name": named[1], "arguments": named[2]} if named else _loads(body)
        return [_call(item) for item in (found if isinstance(found, list) and found else [found])]
    except (ValueError, RecursionError):
        return [ToolCall("", {}, _UNREADABLE)]


def _call(item: Any) -> ToolCall:
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        raise ValueError
    arguments = item.get("arguments", item.get("parameters")) or {}
    arguments = _loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError
    return ToolCall(item["name"], arguments)
