"""Finds out what a chat template can express, by rendering small conversations with it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from os.path import commonprefix
from typing import Any, NamedTuple

from burnish.chat.messages import REASONING_FIELDS
from burnish.chat.response_parser import ResponseParser
from burnish.chat.templates import REFUSALS, THINKING_SWITCHES, apply_template
from burnish.chat.thinking import CLOSE, OPEN, REASONING_FORMATS, THINK, ReasoningFormat
from burnish.chat.tool_calls import CALL_FORMATS, TAGGED_JSON, ParsedCall

_TEXT, _REASONING, _RESULT = "Burnished", "Pondered", "Polished"
_USER = {"role": "user", "content": "?"}
_REPLY = {"role": "assistant", "content": _TEXT}
_IMAGE_TOKEN_NAMES = re.compile(r"(?i)image|img|vision|video|row_\d")
_CALL = ParsedCall("NAME", {"ARGUMENT": "VALUE"})
_PARAMETERS = {"type": "object", "properties": {"ARGUMENT": {"type": "string", "description": "."}}}
_FUNCTION = {"name": _CALL.name, "description": ".", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


class CallStyle(NamedTuple):
    """The form in which a template takes tool calls."""

    json_arguments: bool
    """Whether the arguments must be JSON text, as for DeepSeek-V3."""
    short_ids: bool
    """Whether a call's id must be nine letters or digits, as for Mistral."""

    def format_call(self, call: ParsedCall, call_id: str) -> dict[str, Any]:
        """Format a call in this style, as an item of a message's `tool_calls`."""
        arguments: Any = call.arguments
        if self.json_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        function = {"name": call.name, "arguments": arguments}
        return {"type": "function", "id": call_id, "function": function}


@dataclass(frozen=True)
class TemplateFeatures:
    """What a tokenizer's chat template does with each part of a conversation.

    Each feature is probed when it is first needed. Without a template, nearly all are absent.
    """

    tokenizer: Any
    variables: Mapping[str, Any]

    @cached_property
    def needs_content_parts(self) -> bool:
        """Whether the template needs content as `[{"type": "text", ...}]`, and not as a string.

        Some templates of vision models do.
        """
        as_parts = _USER | {"content": [{"type": "text", "text": _TEXT}]}
        shown = [_TEXT in self._apply([m], True) for m in (_USER | {"content": _TEXT}, as_parts)]
        return shown == [False, True]

    @cached_property
    def shows_system(self) -> bool:
        system = {"role": "system", "content": _TEXT}
        return not self.tokenizer.chat_template or _TEXT in self._render([system, _USER], True)

    @cached_property
    def refuses_empty_replies(self) -> bool:
        empty = self._render([_USER, _REPLY | {"content": ""}, _USER], True)
        return not empty and bool(self.tokenizer.chat_template)

    @cached_property
    def reasoning_field(self) -> str | None:
        """The field in which the template takes an assistant's reasoning, if it has one."""
        turns = [_REPLY, *self._call_turns(self.call_style)[:1]]
        for name, turn in product(REASONING_FIELDS, turns):
            if _REASONING in self._reply(turn | {name: _REASONING}, **THINKING_SWITCHES):
                return name
        return None

    @cached_property
    def reasoning_format(self) -> ReasoningFormat:
        """The markers around the model's reasoning. The default is `<think>` and `</think>`."""
        if self._known_format is not THINK:
            return self._known_format
        if self._render([_USER], True, **THINKING_SWITCHES).endswith(OPEN):
            return ReasoningFormat(OPEN, CLOSE)
        if self.writes_think_tags or not self.reasoning_field:
            return THINK
        reply = self._reply(_REPLY | {self.reasoning_field: _REASONING}, **THINKING_SWITCHES)
        found = re.match(rf"(\s*\S.*?){_REASONING}(\s*\S.*?){_TEXT}", reply, re.DOTALL)
        around_answer = filter(None, map(str.strip, self._reply(_REPLY).split(_TEXT)))
        headers = "|".join([*map(re.escape, around_answer), self.special_tokens.pattern])
        return ReasoningFormat(found[1], found[2], headers) if found else THINK

    @property
    def writes_think_tags(self) -> bool:
        return CLOSE in self._source or OPEN in self._source

    @cached_property
    def lists_tools(self) -> bool:
        return _CALL.name in self._render([_USER], True, tools=_TOOLS)

    @cached_property
    def needs_complete_schemas(self) -> bool:
        """Whether the template fails on a tool that has no description or no parameters."""
        tool = {"type": "function", "function": {"name": _CALL.name}}
        return _CALL.name not in self._render([_USER], True, tools=[tool])

    @cached_property
    def call_style(self) -> CallStyle | None:
        """How the template takes tool calls, or None if it does not show calls and results."""
        for style in map(CallStyle._make, product((False, True), repeat=2)):
            call, result = self._call_turns(style)
            shown = self._reply(call, tools=_TOOLS)
            with_result = self._render([_USER, call, result], True, tools=_TOOLS)
            if _CALL.name in shown and "VALUE" in shown and _RESULT in with_result:
                return style
        return None

    @cached_property
    def example_call(self) -> str:
        """A tool call as the template writes it, without the stop token, or "" if unsupported."""
        text = self.reasoning_format.without_leading_block(self._call_reply)
        return (text.rpartition(self.end_of_call)[0] if self.end_of_call else "") or text

    @cached_property
    def parser(self) -> ResponseParser:
        formats = [x for marker, x in CALL_FORMATS.items() if marker in self._source]
        is_bare = self.example_call.lstrip().startswith("{")
        return ResponseParser(
            self.tokenizer, self.reasoning_format, [*formats, TAGGED_JSON], is_bare
        )

    @cached_property
    def calls_are_parsed(self) -> bool:
        """Whether the parser can read the calls that the template writes."""
        reply = self.tokenizer.encode(self.example_call, add_special_tokens=False)
        return self.parser.parse(reply, "", _TOOLS).calls == [_CALL]

    @cached_property
    def shows_parallel_calls(self) -> bool:
        """Whether one turn can hold several calls."""
        call = self._call_turns(self.call_style)[0]
        twice = self._reply(call | {"tool_calls": call["tool_calls"] * 2}, tools=_TOOLS)
        return twice.count("VALUE") == 2

    @cached_property
    def shows_text_before_calls(self) -> bool:
        """Whether the template shows a turn's text between its reasoning and its tool calls.

        gpt-oss's template does not.
        """
        call = self._call_turns(self.call_style)[0]
        both = {"content": _TEXT, str(self.reasoning_field): _REASONING}
        return _TEXT in self._reply(call | both, tools=_TOOLS).partition("VALUE")[0]

    @cached_property
    def closes_turns(self) -> bool:
        """Whether the template writes anything after the last reply. GLM's does not."""
        return bool(self._reply(_REPLY).partition(_TEXT)[2].strip())

    @cached_property
    def end_of_turn(self) -> str | None:
        """The special token that the model samples to end a reply, if the template has one."""
        following = [] if self.closes_turns else [_USER]
        after = self._render([_USER, _REPLY, *following], False).partition(_TEXT)[2].lstrip()
        while token := self.special_tokens.match(after):
            # Skip the token that closes the reasoning, because the answer follows it.
            if token[0] not in self.reasoning_format.close:
                return token[0]
            after = after[token.end() :].lstrip()
        return None

    @cached_property
    def end_of_call(self) -> str | None:
        """The stop token that ends a turn with a tool call. It may differ from `end_of_turn`."""
        reply = self._call_reply.rstrip()
        if not reply or (self.end_of_turn and self.end_of_turn in reply):
            return self.end_of_turn
        if self.closes_turns:
            specials = self.special_tokens.findall(reply)
            return specials[-1] if specials and reply.endswith(specials[-1]) else None
        whole = self._render([_USER, *self._call_turns(self.call_style)], False, tools=_TOOLS)
        after = whole.rpartition(reply[reply.rindex("VALUE") :])[2].lstrip()
        return token[0] if (token := self.special_tokens.match(after)) else None

    @cached_property
    def special_tokens(self) -> re.Pattern[str]:
        """A pattern that matches the spelling of any special token."""
        added = self.tokenizer.added_tokens_decoder.values()
        spellings = sorted((t.content for t in added if t.special), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @cached_property
    def image_tokens(self) -> re.Pattern[str]:
        """A pattern that matches the spelling of any special token that is part of an image."""
        shown, plain = (
            self._apply([_USER | {"content": [*parts, {"type": "text", "text": _TEXT}]}], True)
            for parts in ([{"type": "image"}], [])
        )
        spellings = (
            x
            for x in (t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special)
            if _IMAGE_TOKEN_NAMES.search(x) or shown.count(x) > plain.count(x)
        )
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @cached_property
    def _source(self) -> str:
        template = self.tokenizer.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else template

    @cached_property
    def _known_format(self) -> ReasoningFormat:
        return next((x for marker, x in REASONING_FORMATS.items() if marker in self._source), THINK)

    @cached_property
    def _call_reply(self) -> str:
        turns = self._call_turns(self.call_style)
        return self._reply(turns[0], tools=_TOOLS) if turns else ""

    def _call_turns(self, style: CallStyle | None) -> list[dict[str, Any]]:
        """Return a turn that calls a tool, and the tool's result."""
        if not style:
            return []
        call_id = "123456789" if style.short_ids else "call_1"
        return [
            {"role": "assistant", "content": "", "tool_calls": [style.format_call(_CALL, call_id)]},
            {"role": "tool", "name": _CALL.name, "tool_call_id": call_id, "content": _RESULT},
        ]

    def _reply(self, turn: dict[str, Any], **options: Any) -> str:
        """Return the text that `turn` adds to a conversation, after the assistant's header."""
        prompt = self._known_format.without_trailing_block(self._render([_USER], True, **options))
        whole = self._render([_USER, turn], False, **options)
        return whole[len(commonprefix([prompt, whole])) :]

    def _render(self, messages: Sequence[dict[str, Any]], generate: bool, **options: Any) -> str:
        if self.needs_content_parts:
            messages = list(map(with_content_parts, messages))
        return self._apply(messages, generate, **options)

    def _apply(self, messages: Sequence[Any], generate: bool, **options: Any) -> str:
        """Render the messages, or return an empty string if the template refuses them."""
        if not self.tokenizer.chat_template:
            return ""
        try:
            return apply_template(self.tokenizer, messages, generate, {**self.variables, **options})
        except REFUSALS:
            return ""


def escape_tokens(value: Any, tokens: re.Pattern[str]) -> Any:
    """Insert a zero-width space into each match of `tokens`, in all strings of a JSON value."""
    if isinstance(value, str):
        return tokens.sub(lambda x: f"{x[0][0]}\u200b{x[0][1:]}" if x[0][1:] else x[0], value)
    if isinstance(value, dict):
        return {name: escape_tokens(item, tokens) for name, item in value.items()}
    return [escape_tokens(x, tokens) for x in value] if isinstance(value, list) else value


def with_content_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(message["content"], list):
        return dict(message)
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
