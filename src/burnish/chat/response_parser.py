"""Parses a reply into its reasoning, content and tool calls, with `tokenizer.parse_response`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from burnish.chat.messages import REASONING_FIELDS
from burnish.chat.thinking import CLOSE, OPEN, ReasoningFormat
from burnish.chat.tool_calls import (
    CALL_FORMATS,
    CallFormat,
    ParsedCall,
    decode_calls,
    decode_json,
    split_bare_call,
)
from burnish.types import ToolSchema

_MAX_MARKERS = 500
"""A reply with more reasoning and tool-call markers than this is not parsed. Parsing takes cubic
time in their number, and a collapsed policy may repeat a marker many times."""


class ParsedResponse(NamedTuple):
    """The parts of a reply. Reasoning that was cut off leaves `content` empty."""

    reasoning: str
    content: str
    calls: list[ParsedCall]


@dataclass(frozen=True)
class ResponseParser:
    """Splits a sampled reply into its reasoning, content and tool calls.

    It uses a `transformers` response template that is built from `reasoning_format` and
    `call_formats`. If that finds no tool call, or a malformed one, the tokenizer's own response
    template is tried too, if it has one.
    """

    tokenizer: Any
    reasoning_format: ReasoningFormat
    call_formats: Sequence[CallFormat]
    writes_bare_calls: bool = False
    """Whether the model writes a call as plain JSON with no marker, as Llama does."""

    @property
    def tokenizer_has_response_template(self) -> bool:
        return bool(getattr(self.tokenizer, "response_template", None))

    @property
    def uses_only_think_tags(self) -> bool:
        """Whether reasoning is marked by `<think>`, and the tokenizer has no response template.

        A reply then needs parsing only if it has a `<think>` block or tool calls.
        """
        return self.reasoning_format.is_think and not self.tokenizer_has_response_template

    def parse(
        self, response: Sequence[int], prompt_text: str, tools: Sequence[ToolSchema]
    ) -> ParsedResponse:
        """Parse any sequence of token ids. Calls are looked for only if there are `tools`."""
        text = self.tokenizer.decode(response)
        if not response or len(self._markers.findall(text)) > _MAX_MARKERS:
            return ParsedResponse(text, "", [])
        parsed = self._parse_with_formats(response, text, prompt_text, tools)
        # For tool calls, `call_formats` take priority over the tokenizer's template. They keep an
        # argument's indentation, and they report one malformed call without rejecting the reply.
        has_valid_calls = parsed.calls and not any(call.problem for call in parsed.calls)
        if self.tokenizer_has_response_template and not has_valid_calls:
            with suppress(ValueError, KeyError, RecursionError):
                other = self._parse_with_tokenizer(response, prompt_text, tools)
                return other if other.calls or not parsed.calls else parsed
        return parsed

    def _parse_with_formats(
        self, response: Sequence[int], text: str, prompt_text: str, tools: Sequence[ToolSchema]
    ) -> ParsedResponse:
        before_close, close, _ = text.partition(CLOSE)
        omits_opening = close and OPEN not in before_close and self.reasoning_format.is_think
        is_open = omits_opening or self.reasoning_format.is_open(prompt_text)
        call_fields = {f"calls{n}": x for n, x in enumerate(self.call_formats)} if tools else {}
        template = {"start_anchor_pattern": r"\A", "fields": self._text_fields | call_fields}
        prefix = self.reasoning_format.open if is_open else ""
        try:
            found = self.tokenizer.parse_response(list(response), template, prefix=prefix)
        except (ValueError, RecursionError):  # Only Gemma's dialect of JSON can raise.
            return ParsedResponse("", "", [ParsedCall("unknown", {}, "a call could not be read")])
        content, calls = found.get("content", ""), []
        for name, call_format in call_fields.items():
            closed = len(re.findall(call_format["close_pattern"], text))
            for index, match in enumerate(found.get(name, ())):
                calls += decode_calls(match, tools, is_closed=index < closed)
        if tools and not calls:
            content, calls = split_bare_call(content, after_text=self.writes_bare_calls)
        return ParsedResponse(found.get("reasoning", "").strip(), content, calls)

    def _parse_with_tokenizer(
        self, response: Sequence[int], prompt_text: str, tools: Sequence[ToolSchema]
    ) -> ParsedResponse:
        found = self.tokenizer.parse_response(list(response), prefix=prompt_text, tools=list(tools))
        reasoning = next((found[name] for name in REASONING_FIELDS if found.get(name)), "")
        calls = [decode_json(call.get("function", call)) for call in found.get("tool_calls") or ()]
        return ParsedResponse(reasoning, found.get("content") or "", calls if tools else [])

    @cached_property
    def _text_fields(self) -> dict[str, Any]:
        """The response template's fields other than calls. `content` gets all unmarked text."""
        start, end, headers, start_pattern = self.reasoning_format
        # Reasoning ends at the first token of its closing text, even if the rest does not follow.
        first, rest = re.split(r"(?<=[>\]])|\Z", end.strip(), maxsplit=1)
        text = {"repeats": True, "join": "\n" if headers else "", "content_args": {"strip": False}}
        reasoning = {
            "open_pattern": start_pattern or re.escape(start.strip()),
            "close_pattern": f"{re.escape(first)}(?:{re.escape(rest)})?",
        }
        fields = {"content": text, "reasoning": text | reasoning}
        if headers:
            # When two fields match the same text, `transformers` picks the alphabetically first.
            fields["skipped"] = {"open_pattern": headers, "close_pattern": ""}
        return fields

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """A pattern that matches the markers that may open reasoning, a tool call or a header."""
        literals = (self.reasoning_format.open.strip(), "<tool_call>", *CALL_FORMATS)
        patterns = [*map(re.escape, literals), self.reasoning_format.headers]
        return re.compile("|".join(filter(None, patterns)))
