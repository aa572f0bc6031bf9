"""Renders conversations as text, so that all of their content reaches the model.

Chat templates differ in what they accept, and most ignore the rest without an error. The renderer
converts each message to a form that the template shows, and checks the result.
"""

import hashlib
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, repeat, takewhile
from os.path import commonprefix
from typing import Any, Self

from burnish.chat.image_parts import IMAGE_MARK, list_images, split_content, without_marks
from burnish.chat.image_processor import ImageProcessor
from burnish.chat.template_features import (
    CallStyle,
    TemplateFeatures,
    escape_tokens,
    with_content_parts,
)
from burnish.chat.templates import REFUSALS, THINKING_SWITCHES, apply_template
from burnish.chat.thinking import CLOSE, OPEN
from burnish.chat.tool_calls import ParsedCall, describe_tools, with_tagged_calls
from burnish.errors import UserError, first_line
from burnish.images import Image
from burnish.types import Message, ToolSchema

_SENTINEL = "Burnished7placeholder"
_SPACE = re.compile(r"[\s\u200b]+")
_EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class Conversation:
    """The messages and tools that the model sees. Any system prompt is the first message."""

    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    origin: str
    """The row's location, for error messages."""
    thinking: bool | None = None
    """Turns the template's thinking mode on or off, unless `data.template_kwargs` sets it."""

    def followed_by(self, *messages: Message) -> Self:
        return replace(self, messages=[*self.messages, *messages])


@dataclass(frozen=True)
class Renderer:
    """Applies a chat template to conversations, and to the replies that are trained on."""

    features: TemplateFeatures
    offline: bool
    """Whether the replies come from the dataset, as in SFT, and are never sampled. If so, the
    template's tool-call format is used even if `ResponseParser` cannot parse that format."""
    image_processor: ImageProcessor | None = None

    @property
    def has_native_tools(self) -> bool:
        """Whether tool calls and results are written in the chat template's own format.

        Otherwise they are written as text, in `<tool_call>` and `<tool_response>` tags.
        """
        features = self.features
        return bool(features.call_style) and (self.offline or features.calls_are_parsed)

    def render(self, conversation: Conversation, generate: bool = True) -> str:
        """Return the conversation's text. With `generate`, it ends where the next reply begins.

        Raises `UserError` if the template refuses the messages or leaves one out. Earlier
        assistant turns are exempt, because templates shorten them on purpose.
        """
        images = list_images(conversation.messages)
        marker = self._find_image_marker(conversation) if images else ""
        text, position = self._apply(conversation, generate), 0
        if images and text.count(marker) != len(images):
            roles = dict.fromkeys(f"`{m['role']}`" for m in conversation.messages if "images" in m)
            raise _omission(conversation, f"an image in a {' or '.join(roles)} message")
        for index, message in enumerate(conversation.messages):
            if message["role"] == "assistant" or "images" in message:
                continue
            if (found := text.find(message["content"].strip(), position)) >= 0:
                position = found
                continue
            # The template may have escaped, edited or moved the text, so check whether a
            # placeholder word in its place is rendered.
            marked = list(conversation.messages)
            marked[index] = message | {"content": _SENTINEL}
            if _SENTINEL not in self._apply(replace(conversation, messages=marked), generate):
                raise _omission(conversation, f"message {index + 1} (`{message['role']}`)")
        return text

    def list_images(self, conversation: Conversation) -> list[Image]:
        """Return the conversation's images, in the order of their markers in its text."""
        images = list_images(conversation.messages)
        return images and list_images(self.arrange_parallel_calls(conversation.messages))

    def render_reply(self, conversation: Conversation, turn: Message) -> tuple[str, str]:
        """Return the prompt for an assistant's turn, and the turn as the model would generate it.

        Raises `UserError` if any of its reasoning, content or tool calls cannot be shown.
        """
        prompt = self.render(conversation)
        if not self.features.tokenizer.chat_template:
            return prompt, self._apply(replace(conversation, messages=[turn], tools=()), False)
        whole = self._apply(conversation.followed_by(turn), generate=False)
        if not whole.startswith(prompt) and conversation.thinking is None:
            # Several templates write a reply that has no reasoning as if thinking were off.
            thinking_off = self._apply(replace(conversation, thinking=False), generate=True)
            prompt = thinking_off if whole.startswith(thinking_off) else prompt
        reply = whole[len(prompt) :]
        if not whole.startswith(prompt) or self.find_omission(turn, reply):
            prompt, reply = self._assemble_reply(conversation, turn, prompt)
            if omitted := self.find_omission(turn, reply):
                raise _omission(conversation, f"the assistant's {omitted}")
        return prompt, reply if self.features.closes_turns else reply + (self.end_of(turn) or "")

    def end_of(self, turn: Message) -> str | None:
        """Return the special token with which the model would end this turn."""
        calls_natively = turn.get("tool_calls") and self.has_native_tools
        return self.features.end_of_call if calls_natively else self.features.end_of_turn

    def split_reasoning(self, turn: Message) -> tuple[str, str]:
        """Return a turn's reasoning and its content. A leading `<think>` block is reasoning."""
        content, reasoning = turn["content"], turn.get("reasoning_content", "")
        head, close, rest = content.lstrip().partition(CLOSE)
        # A model whose template opens the block is logged without the opening tag.
        lacks_opening = not reasoning and OPEN not in head and self.features.writes_think_tags
        is_block = head.startswith(OPEN) or lacks_opening
        if turn["role"] != "assistant" or not close or not is_block:
            return reasoning.strip(), content
        parts = dict.fromkeys([reasoning.strip(), head.removeprefix(OPEN).strip()])
        return "\n\n".join(filter(None, parts)), rest.lstrip()

    def arrange_parallel_calls(self, messages: Sequence[Message]) -> list[Message]:
        """Sort the results of parallel tool calls into the order of the calls.

        Few templates show call ids, so the model can match a result to its call only by position.
        If the template allows only one call per turn, each call gets its own assistant turn,
        followed by its result.
        """
        arranged: list[Message] = []
        remaining = deque(messages)
        while remaining:
            turn = remaining.popleft()
            calls = turn.get("tool_calls", [])
            results = list(takewhile(lambda m: m["role"] == "tool", remaining)) if calls else []
            if len(calls) < 2 or len(results) != len(calls):
                arranged.append(turn)
                continue
            by_id = {remaining.popleft().get("tool_call_id"): result for result in results}
            if by_id.keys() == {call.get("id") for call in calls} and len(by_id) == len(calls):
                results = [by_id[call.get("id")] for call in calls]
            if not self.has_native_tools or self.features.shows_parallel_calls:
                arranged += [turn, *results]
                continue
            for call, result in zip(calls, results, strict=True):
                arranged += [turn | {"tool_calls": [call]}, result]
                turn = _without(turn, "reasoning_content") | {"content": ""}
        return arranged

    def _assemble_reply(
        self, conversation: Conversation, turn: Message, prompt: str
    ) -> tuple[str, str]:
        """Build the text that the model would sample for `turn`. Returns the prompt and the reply.

        This is the fallback for a template that renders a finished turn differently from how the
        model generates it. For example, DeepSeek-R1's template opens the reasoning block in the
        prompt, and removes the reasoning from every reply. So the turn is rendered without its
        reasoning and without the history, which could affect it, and the reasoning is then added in
        front.
        """
        reasoning_format = self.features.reasoning_format
        reasoning, content = self.split_reasoning(turn)
        alone = replace(conversation, messages=[{"role": "user", "content": "?"}])
        header = reasoning_format.without_trailing_block(self._apply(alone, generate=True))
        # A placeholder keeps the template from editing content that mentions `</think>`.
        answer = _without(turn, "reasoning_content") | {"content": content and _SENTINEL}
        whole = self._apply(alone.followed_by(answer), generate=False)
        reply = reasoning_format.without_leading_block(whole[len(commonprefix([header, whole])) :])
        if content and turn.get("tool_calls") and _SENTINEL not in reply:
            reply = f"{_SENTINEL}\n{reply}"  # Llama's template shows only the call.
        reply = reply.replace(_SENTINEL, content, 1)
        if reasoning_format.is_open(prompt):
            return prompt, reasoning + reasoning_format.close + reply
        if reasoning:
            return reasoning_format.without_trailing_block(prompt), reasoning_format.wrap(
                reasoning
            ) + reply
        return prompt, reply

    def find_omission(self, turn: Message, reply: str) -> str | None:
        """Name the first part of an assistant's turn that is missing from its rendered text."""
        for name, text in zip(("reasoning", "text"), self.split_reasoning(turn), strict=True):
            if not _contains(reply, text):
                return name
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        names = Counter(name for call in calls for name in (call["name"], *call["arguments"]))
        if any(reply.count(name) < count for name, count in names.items()):
            return "tool call" if len(calls) == 1 else f"{len(calls)} tool calls in one turn"
        return None

    def _apply(self, conversation: Conversation, generate: bool) -> str:
        features, has_images = self.features, bool(list_images(conversation.messages))
        if self.image_processor:
            conversation = self._escape_images(conversation, has_images)
        messages = self._adapt(conversation)
        if not features.tokenizer.chat_template:
            text = "\n\n".join(message["content"] for message in messages)
            marker = self._find_image_marker(conversation) if has_images else IMAGE_MARK
            return text.replace(IMAGE_MARK, marker)
        if has_images:
            messages = list(map(_with_image_parts, messages))
        options = dict(features.variables)
        if conversation.thinking is not None:
            options = dict.fromkeys(THINKING_SWITCHES, conversation.thinking) | options
        if conversation.tools and self.has_native_tools and features.lists_tools:
            defaults = _EMPTY_FUNCTION if features.needs_complete_schemas else {}
            options["tools"] = [
                t | {"function": defaults | t["function"]} for t in conversation.tools
            ]
        if features.needs_content_parts:
            messages = list(map(with_content_parts, messages))
        try:
            return apply_template(features.tokenizer, messages, generate, options)
        except REFUSALS as error:
            roles = ", ".join(message["role"] for message in conversation.messages)
            raise UserError(
                f"{conversation.origin}: the model's chat template refuses these messages "
                f"({roles:.200}): {first_line(error)}. Change the messages, `data.system_prompt`, "
                "`data.template_kwargs` or `model.chat_template`."
            ) from None

    def _find_image_marker(self, conversation: Conversation) -> str:
        if self.image_processor is None:
            raise UserError(
                f"{conversation.origin} has an image, but the model takes only text. Use a "
                "vision-language model."
            )
        return self.image_processor.marker

    def _escape_images(self, conversation: Conversation, has_images: bool) -> Conversation:
        """Escape image tokens and `IMAGE_MARK` in plain text, so they are not read as images."""
        messages, tools = escape_tokens(
            [list(conversation.messages), list(conversation.tools)], self.features.image_tokens
        )
        for message in messages:
            if has_images and "images" not in message:
                message["content"] = without_marks(message["content"])
        return replace(conversation, messages=messages, tools=tools)

    def _adapt(self, conversation: Conversation) -> list[Any]:
        """Convert tool calls, reasoning and the system prompt to forms that the template takes."""
        features, tools = self.features, conversation.tools
        messages: list[Any] = self.arrange_parallel_calls(conversation.messages)
        if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            style = features.call_style if self.has_native_tools else None
            messages = list(_native_calls(messages, style) if style else _fallback_calls(messages))
        messages = [self._adapt_reasoning(m) if m["role"] == "assistant" else m for m in messages]
        if tools and not (self.has_native_tools and features.lists_tools):
            listed = describe_tools(tools, features.example_call if self.has_native_tools else None)
            if messages[0]["role"] != "system" and features.shows_system:
                messages.insert(0, {"role": "system", "content": listed})
            else:
                messages[0] = messages[0] | {"content": f"{messages[0]['content']}\n\n{listed}"}
        if [m["role"] for m in messages[:2]] == ["system", "user"] and not features.shows_system:
            system, user, *rest = messages
            messages = [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]
        return messages

    def _adapt_reasoning(self, turn: Message) -> Any:
        """Move a turn's reasoning to the template's field for it, or else to a `<think>` block."""
        reasoning, content = self.split_reasoning(turn)
        features, field = self.features, self.features.reasoning_field
        if field and content and "tool_calls" in turn and not features.shows_text_before_calls:
            reasoning, content = f"{reasoning}\n\n{content}".strip(), ""
        if not reasoning and content == turn["content"]:
            is_refused = not content and "tool_calls" not in turn and features.refuses_empty_replies
            return turn | {"content": " "} if is_refused else turn
        plain = _without(turn, "reasoning_content") | {"content": content}
        if field:
            return {**plain, field: reasoning}
        if not features.reasoning_format.is_think:
            # The template cannot show reasoning. `_assemble_reply` adds it to a trained reply.
            return plain
        if turn["content"].lstrip().startswith(OPEN) and "reasoning_content" not in turn:
            return turn
        return plain | {"content": features.reasoning_format.wrap(reasoning) + content}


def _native_calls(messages: Sequence[Message], style: CallStyle) -> Iterator[Any]:
    """Prepare tool calls and results for a template that has its own tool-call format.

    Each call gets an id, and each result gets its call's id and tool name.
    """
    unanswered: list[tuple[str | None, dict[str, Any]]] = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = []
            for number, call in enumerate(calls):
                call_id = call.get("id") or f"call{index:03}{number:02}"
                if style.short_ids and not re.fullmatch("[a-zA-Z0-9]{9}", call_id):
                    call_id = hashlib.sha256(call_id.encode()).hexdigest()[:9]
                converted = style.format_call(ParsedCall(**call["function"]), call_id)
                unanswered.append((call.get("id"), converted))
            yield {**message, "tool_calls": [converted for _, converted in unanswered]}
        elif message["role"] == "tool" and unanswered:
            ids, wanted = [given for given, _ in unanswered], message.get("tool_call_id")
            _, answered = unanswered.pop(ids.index(wanted) if wanted in ids else 0)
            yield {"name": answered["function"]["name"], **message, "tool_call_id": answered["id"]}
        elif message["role"] == "tool":  # Its call is written in the assistant's content.
            yield {"tool_call_id": f"call{index:05}", **message}
        else:
            yield message


def _fallback_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Write calls into the assistant's content, and their results into a user message."""
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            yield {"role": "user", "content": "\n".join(results)}
            continue
        for message in run:
            content = with_tagged_calls(message["content"], message.get("tool_calls", ()))
            yield _without(message, "tool_calls") | {"content": content}


def _with_image_parts(message: Message) -> Any:
    """Convert a message with images to the list of text and image parts that templates expect."""
    if IMAGE_MARK not in message["content"]:
        return message
    parts = split_content(message["content"], repeat({"type": "image"}))
    return {**_without(message, "images"), "content": parts}


def _without(message: Message, field: str) -> Message:
    rest: Any = {name: value for name, value in message.items() if name != field}
    return rest


def _contains(text: str, part: str) -> bool:
    """Whether `part` is in `text`, apart from white space, which templates often change."""
    return part in text or _SPACE.sub("", part) in _SPACE.sub("", text)


def _omission(conversation: Conversation, part: str) -> UserError:
    return UserError(
        f"{conversation.origin}: the model's chat template leaves out {part}. Change the row, or "
        "set `model.chat_template` to a template that shows it."
    )
