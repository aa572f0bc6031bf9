"""`ChatFormat`: converts between a model's token ids and chat messages, in both directions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from burnish.chat.image_parts import prepend_images
from burnish.chat.image_processor import ImageProcessor
from burnish.chat.image_tokenizer import ImageTokenizer
from burnish.chat.renderer import Conversation, Renderer
from burnish.chat.template_features import TemplateFeatures, escape_tokens
from burnish.chat.thinking import CLOSE, OPEN, whole_reply
from burnish.chat.tool_calls import ParsedCall, with_tagged_calls
from burnish.images import Image, plain_ids
from burnish.types import Message, Prompt, Task, TokenIds, ToolCall, ToolSchema, as_messages


class Reply(NamedTuple):
    """One sampled reply, parsed."""

    message: Message
    """The reply as an assistant message for reward functions.

    It is a part of their `conversation` argument, and its content is their `response` argument. The
    content has no special tokens. A `<think>` block stays in the content, and reasoning in any
    other markup moves to `reasoning_content`. Valid tool calls are also listed in `tool_calls`.
    """
    turn: Message
    """The reply as a message to pass to the chat template, when later prompts are rendered."""
    calls: Sequence[ParsedCall] = ()
    """All its tool calls, including malformed ones."""

    @property
    def text(self) -> str:
        return self.message["content"]


def with_system_prompt(prompt: Prompt, system_prompt: str | None) -> list[Message]:
    """Return the prompt as messages, and prepend `system_prompt` if they have no system message."""
    messages = as_messages(prompt)
    if system_prompt is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


@dataclass(frozen=True)
class ChatFormat:
    """A model's tokenizer and chat template, with the run's system prompt and tools."""

    tokenizer: Any
    declared_eos_ids: int | Iterable[int] | None
    """The `eos_token_id` of the model's generation config."""
    system_prompt: str | None
    template_kwargs: Mapping[str, Any]
    tools: Sequence[ToolSchema] = ()
    offline: bool = False
    """Whether the replies come from the data, as in SFT, and are never sampled."""
    image_processor: ImageProcessor | None = None
    """None if the model takes only text."""

    @cached_property
    def features(self) -> TemplateFeatures:
        return TemplateFeatures(self.tokenizer, self.template_kwargs)

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.features, self.offline, self.image_processor)

    @cached_property
    def image_tokenizer(self) -> ImageTokenizer:
        assert self.image_processor  # The renderer refuses images for any other model.
        return ImageTokenizer(self.tokenizer, self.image_processor)

    @cached_property
    def end_tokens(self) -> TokenIds:
        """The ids of the tokens that end a reply.

        They are collected from the generation config, the tokenizer and the chat template, because
        these often disagree.
        """
        ends = self.declared_eos_ids
        declared = list(ends) if isinstance(ends, Iterable) else [ends]
        in_template = filter(None, (self.features.end_of_turn, self.features.end_of_call))
        closing = map(self.tokenizer.convert_tokens_to_ids, in_template)
        found = [*declared, self.tokenizer.eos_token_id, *closing]
        return tuple(dict.fromkeys(token for token in found if token is not None))

    def conversation(self, task: Task, prompt: Prompt | None = None) -> Conversation:
        """Return a task's messages and tools, with the system prompt and the images added.

        A `prompt` from an environment replaces the task's own.
        """
        system = self.system_prompt if task.system is None else task.system
        messages = with_system_prompt(task.prompt if prompt is None else prompt, system)
        return Conversation(
            prepend_images(messages, task.images), self.tools_for(task), task.origin
        )

    def tools_for(self, task: Task) -> list[ToolSchema]:
        """Return the run's tools, plus the task's own tools whose names are not already taken."""
        names = {tool["function"]["name"] for tool in self.tools}
        return [*self.tools, *(t for t in task.tools if t["function"]["name"] not in names)]

    def render(self, conversation: Conversation, generate: bool = True) -> str:
        """Apply the chat template. With `generate`, the text ends where the next reply begins."""
        return self.renderer.render(conversation, generate)

    def encode(self, tasks: Sequence[Task]) -> list[TokenIds]:
        """Tokenize each task's prompt, up to where the response begins."""
        conversations = list(map(self.conversation, tasks))
        texts = list(map(self.render, conversations))
        if not any(task.images for task in tasks):
            return self.tokenize(texts)
        return list(map(self.tokenize_conversation, conversations, texts))

    def tokenize_conversation(self, conversation: Conversation, text: str) -> TokenIds:
        """Tokenize `text`, which is a rendered conversation or a prefix of it, with its images."""
        images = self.renderer.list_images(conversation)
        return self.tokenize_with_images(text, images, conversation.origin)

    def tokenize_with_images(
        self, text: str, images: Sequence[Image], origin: str, from_start: bool = True
    ) -> TokenIds:
        """Tokenize rendered text as `tokenize` does, expanding each image marker to its tokens."""
        if not images:
            return self.tokenize([text], from_start)[0]
        (start,) = self.tokenize([""], from_start)
        return start + self.image_tokenizer.encode(text, images, origin)

    def encode_for_classifier(self, task: Task, response: Sequence[Message]) -> dict[str, Any]:
        """Tokenize a reward model's input, in the same way for training and for grading."""
        prompt, (*earlier, last) = self.conversation(task), response
        if not self.tokenizer.chat_template:
            pair = (self.render(prompt), self.render(Conversation(response, (), task.origin)))
            return dict(self.tokenizer(*pair, verbose=False))
        text = self.render(prompt.followed_by(*response), generate=False)
        if self.renderer.find_omission(last, text):
            text = "".join(self.renderer.render_reply(prompt.followed_by(*earlier), last))
        return dict(self.tokenizer(text, add_special_tokens=False, verbose=False))

    def tokenize(self, texts: list[str], from_start: bool = True) -> list[TokenIds]:
        """Tokenize rendered texts. If `from_start` is false, no start (BOS) token is added."""
        if not texts:
            return []
        rows = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        # A template writes its own start token. Plain text gets the tokenizer's, and no end token.
        start = self._start_tokens() if from_start and not self.tokenizer.chat_template else ()
        return [(*start, *row) for row in rows]

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(
            plain_ids(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def reply_text(self, tokens: Sequence[int], special: bool = False) -> str:
        """Decode a reply without its end token. It is not parsed, so it includes any reasoning."""
        return self.decode(self._without_end(tokens), special)

    def parse_reply(
        self, tokens: Sequence[int], prompt_text: str, tools: Sequence[ToolSchema]
    ) -> Reply:
        """Split a sampled reply into its reasoning, content and tool calls.

        Tool calls are parsed only if `tools` is not empty.
        """
        tokens, parser = self._without_end(tokens), self.features.parser
        sampled = self.decode(tokens, special=True)
        visible = self.decode([t for t in tokens if t not in self._hidden_tokens], special=True)
        unparsed = Message(role="assistant", content=whole_reply(sampled, prompt_text))
        has_think_block = OPEN in unparsed["content"] or CLOSE in sampled
        if parser.uses_only_think_tags and not tools:
            # No parsing is needed, because the renderer separates a `<think>` block later.
            return Reply({"role": "assistant", "content": visible}, unparsed)

        reasoning, content, calls = parser.parse(tokens, prompt_text, tools)
        content = content.strip() if reasoning or calls else content
        valid = [call.as_tool_call() for call in calls if not call.problem]
        answer = with_tagged_calls(self.features.special_tokens.sub("", content), valid)
        turn = _assistant_message(content, reasoning, [call.as_tool_call() for call in calls])
        if not parser.reasoning_format.is_think or (reasoning and not has_think_block):
            return Reply(_assistant_message(answer, reasoning, valid), turn, calls)
        if calls and visible != sampled:  # Without its special tokens, a call would be unreadable.
            visible = "".join(visible.rpartition(CLOSE)[:2]) + answer
        elif len(valid) < len(calls) or not calls:  # Later prompts show the reply as sampled.
            turn = unparsed
        return Reply(_assistant_message(visible, "", valid), turn, calls)

    def escape_special_tokens(self, text: str) -> str:
        """Insert a zero-width space into each special token in `text`, so it tokenizes as text."""
        return escape_tokens(text, self.features.special_tokens)

    @cached_property
    def _hidden_tokens(self) -> frozenset[int]:
        """The special tokens, except for `<think>` tags, which rewards look for."""
        added = self.tokenizer.added_tokens_decoder.items()
        return frozenset(n for n, t in added if t.special and t.content not in (OPEN, CLOSE))

    def _without_end(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens[:-1] if tokens[-1] in self.end_tokens else tokens

    def _start_tokens(self) -> TokenIds:
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        return tuple(marked["input_ids"][: marked["special_tokens_mask"].index(0)])


def _assistant_message(content: str, reasoning: str, calls: list[ToolCall]) -> Message:
    message = Message(role="assistant", content=content)
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message
