"""Tool-call formats: how each model family writes a call, and how its arguments are decoded.

A format is one field of a `transformers` response template. `response_parser.py` finds the calls
with it, and `decode_calls` turns each match into a name and typed arguments.
"""

# ruff: noqa: RUF001  (DeepSeek's control tokens have full-width bars.)

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from burnish.chat.literals import parse_literal
from burnish.chat.schema_types import declared_types, listed_values
from burnish.types import ToolCall, ToolSchema

CallFormat = dict[str, Any]

_NAME = r"(?P<name>[\w.-]+)"
_NO_NAME = "(?P<name>)"
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_EXAMPLE = '<tool_call>{"name": "NAME", "arguments": {...}}</tool_call>'
_PROBLEMS = {
    "json": 'a call should be JSON like {"name": "...", "arguments": {...}}',
    "python": 'a call should be like name(argument="value")',
    "xml": "the call is incomplete or malformed",
}

_BARE_CALL = re.compile(r'^\s*(?:<\|python_tag\|>)?(?=\{\s*")', re.MULTILINE)
_MAX_BARE_CANDIDATES = 8

_load_json = json.JSONDecoder(strict=False).decode  # Models write code with raw line breaks.


class ParsedCall(NamedTuple):
    """A tool call in a model's reply."""

    name: str
    arguments: dict[str, Any]
    problem: str | None = None
    """Why the call could not be parsed, or None if it is valid. A malformed call keeps its raw
    text, if any, in `arguments["text"]`."""

    def as_tool_call(self) -> ToolCall:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def _call_format(start: str, end: str, syntax: str = "json", **parser: Any) -> CallFormat:
    """Build the format of calls that lie between the regular expressions `start` and `end`.

    `start` has the group `name`, which is empty if the tool's name is in the call's body.
    """
    transform = {"name": "{name}", "body": "{content}", "syntax": syntax}
    patterns = {"open_pattern": start, "close_pattern": end}
    return {**patterns, "repeats": True, "transform": transform, **parser}


def _xml_format(start: str, end: str, argument: str) -> CallFormat:
    return _call_format(
        start, end, "xml", content="xml-inline", content_args={"tag_pattern": argument}
    )


TAGGED_JSON = _call_format(f"<tool_call>{_NO_NAME}", "</tool_call>")
"""The format of Hermes and Qwen, which is also the fallback for templates that have none."""
CALL_FORMATS = {
    "<function=": _xml_format(  # Qwen3-Coder, Qwen3.5 and Nemotron
        r"<tool_call>\s*<function=(?P<name>[^>]*)>",
        r"</function>\s*(?:</tool_call>)?|</tool_call>",
        r"<parameter=(?P<key>[^>]*)>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)",
    ),
    "<arg_key>": _xml_format(  # GLM
        rf"<tool_call>\s*{_NAME}\s*(?=<arg_key>|</tool_call>)",
        "</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)",
    ),
    "｜DSML｜": _xml_format(  # DeepSeek-V4
        r'(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke name="(?P<name>[^"]*)">',
        r"</｜DSML｜ ?invoke>\s*(?:</｜DSML｜ ?\w*calls>)?",
        r'<｜DSML｜ ?parameter name="(?P<key>[^"]*)"[^>]*>(?P<value>.*?)</｜DSML｜ ?parameter>',
    ),
    "<｜tool▁call▁begin｜>": _call_format(  # DeepSeek-V3 and R1
        r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>"
        rf"(?:function<｜tool▁sep｜>{_NAME}\s*```json|{_NAME}<｜tool▁sep｜>)",
        r"(?:```)?<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?",
    ),
    "[TOOL_CALLS]": _call_format(  # Mistral
        r"\[TOOL_CALLS\]\s*(?P<name>[\w.-]*)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
        r"(?=\[TOOL_CALLS\])",
    ),
    "<|channel|>": _call_format(  # gpt-oss, which names the tool before or after the channel
        rf"(?:<\|channel\|>\w+)? ?to=(?:functions\.)?{_NAME}[^\n]{{0,60}}?<\|message\|>",
        r"<\|call\|>|<\|end\|>",
    ),
    "<|tool_call>": _call_format(  # Gemma 4
        rf"<\|tool_call>call:{_NAME}",
        r"<tool_call\|>",
        content="json",
        content_args={
            "unquoted_keys": True,
            "string_delims": [['<|"|>', '<|"|>']],
            "allow_non_json": True,
        },
    ),
    "<function_calls>": _call_format(  # OLMo 3
        f"<function_calls>{_NO_NAME}", "</function_calls>", "python"
    ),
    "<|tool_call_start|>": _call_format(  # LFM2
        rf"<\|tool_call_start\|>{_NO_NAME}", r"<\|tool_call_end\|>", "python"
    ),
}
"""The formats other than `TAGGED_JSON`, each keyed by a marker that identifies its template."""


def decode_calls(
    match: dict[str, Any], tools: Sequence[ToolSchema], is_closed: bool
) -> list[ParsedCall]:
    """Decode one match of a call format. A malformed call is returned with its `problem`.

    `is_closed` says whether the call's closing marker was sampled. Nothing is evaluated.
    """
    name, body, syntax = match["name"], match["body"], match["syntax"]
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if syntax == "python":
            return list(_decode_python(body))
        if syntax == "json":
            return _decode_json_calls(
                {"name": name, "arguments": body} if name else _load_json(body)
            )
        if is_closed:  # Otherwise its last argument may have been cut off.
            return [decode_json({"name": name, "arguments": _restore_types(name, body, tools)})]
    text = body if isinstance(body, str) else ascii(body)
    return [ParsedCall(name or "unknown", {"text": text}, _PROBLEMS[syntax])]


def split_bare_call(content: str, after_text: bool) -> tuple[str, list[ParsedCall]]:
    """Find a tool call that is written as plain JSON, with no marker, at the end of `content`.

    Returns the text before the call and a list with the call, or all of `content` and an empty
    list. The JSON must start `content` or, with `after_text`, start any line. JSON that is not a
    valid call is treated as an ordinary answer.
    """
    for start in islice(_BARE_CALL.finditer(content), _MAX_BARE_CANDIDATES):
        with suppress(ValueError, RecursionError):
            found = _load_json(content[start.end() :])
            if {"arguments", "parameters"} & found.keys() and (after_text or not start.start()):
                return content[: start.start()], [decode_json(found)]
    return content, []


def decode_json(item: Any) -> ParsedCall:
    """Decode `{"name": ..., "arguments": ...}`. Raises `ValueError` if it is anything else."""
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        raise ValueError("a call has no name")
    arguments = item.get("arguments", item.get("parameters")) or {}
    arguments = _load_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are not an object")
    # This turns tuples into lists. It rejects an escaped lone surrogate, which no tokenizer takes.
    return ParsedCall(
        *json.loads(json.dumps([item["name"], arguments], ensure_ascii=False).encode())
    )


def describe_tools(tools: Sequence[ToolSchema], example: str | None = None) -> str:
    """Describe the tools in a system prompt, for a template that does not list them itself."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instruction = f"To use one, write:\n{example or _EXAMPLE}"
    return f"You can use these tools:\n<tools>\n{listed}\n</tools>\n{instruction}"


def with_tagged_calls(content: str, calls: Sequence[ToolCall]) -> str:
    """Append tool calls to a reply's text, as JSON in `<tool_call>` tags."""
    bodies = (json.dumps(call["function"], ensure_ascii=False, default=str) for call in calls)
    return "\n".join(filter(None, [content, *(f"<tool_call>{x}</tool_call>" for x in bodies)]))


def _decode_json_calls(found: Any) -> list[ParsedCall]:
    return [decode_json(item) for item in (found if isinstance(found, list) and found else [found])]


def _decode_python(text: str) -> Iterator[ParsedCall]:
    """Decode `f(x=1)`, one call on each line or all in a list. Only literals are accepted."""
    statements = ast.parse(text.strip()).body
    nodes = [getattr(statement, "value", None) for statement in statements] or [None]
    for node in nodes[0].elts if isinstance(nodes[0], ast.List) and len(nodes) == 1 else nodes:
        if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
            raise ValueError("expected a call with keyword arguments")
        values = {str(k.arg): _JsonConstants().visit(k.value) for k in node.keywords}
        arguments = {name: ast.literal_eval(value) for name, value in values.items()}
        yield decode_json({"name": ast.unparse(node.func), "arguments": arguments})


class _JsonConstants(ast.NodeTransformer):
    """Converts `true`, `false` and `null` to constants, since templates write values as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _restore_types(name: str, texts: dict[str, str], tools: Sequence[ToolSchema]) -> dict[str, Any]:
    """Decode arguments that a format writes as plain text, according to the tool's schema."""
    function: Any = next((t["function"] for t in tools if t["function"]["name"] == name), {})
    parameters = function.get("parameters", {})
    schemas = parameters.get("properties") or {}
    arguments: dict[str, Any] = dict(texts)
    for key, text in texts.items():
        if text in listed_values(schemas.get(key), parameters):
            continue
        types = declared_types(schemas.get(key), parameters)
        if "string" not in types:
            # Some templates write values as Python does, such as `None` and `['a']`.
            is_python = text.strip() in ("None", "True", "False") or text.lstrip()[:1] in ("[", "{")
            with suppress(ValueError, RecursionError):
                arguments[key] = parse_literal(text) if is_python else json.loads(text)
        elif "null" in types and text.strip() in ("None", "null"):
            arguments[key] = None
    return arguments
