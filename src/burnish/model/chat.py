"""Between text and tokens, in the way that the model's own files prescribe."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from burnish.errors import UserError, first_line
from burnish.types import Task, TokenIds


@dataclass(frozen=True)
class ChatFormat:
    tokenizer: Any
    declared_ends: int | Iterable[int] | None
    """The `eos_token_id` of the model's generation config."""
    system_prompt: str | None
    template_kwargs: Mapping[str, Any]

    @cached_property
    def end_tokens(self) -> TokenIds:
        """Models name their end in up to three places, and often not the same one in each."""
        ends = self.declared_ends
        declared = list(ends) if isinstance(ends, Iterable) else [ends]
        found = [*declared, self.tokenizer.eos_token_id, self._end_of_turn()]
        return tuple(dict.fromkeys(token for token in found if token is not None))

    def encode(self, tasks: Sequence[Task]) -> list[TokenIds]:
        """Each task's prompt, up to where the response begins."""
        texts = [self._render(task) for task in tasks]
        if not texts:
            return []
        rows = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        # A template writes its own start token. Plain text gets the tokenizer's, and no end token.
        start = () if self.tokenizer.chat_template else self._start_tokens()
        return [(*start, *row) for row in rows]

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def _render(self, task: Task) -> str:
        prompt = task.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self._apply_template(messages, add_generation_prompt=True)
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"{task.origin}: the model's chat template refuses these messages ({roles}): "
                f"{first_line(error)}. Change the messages, `data.system_prompt` or "
                "`data.template_kwargs`."
            ) from None

    def _apply_template(self, messages: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **self.template_kwargs,
        )

    def _start_tokens(self) -> TokenIds:
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        return tuple(marked["input_ids"][: marked["special_tokens_mask"].index(0)])

    def _end_of_turn(self) -> int | None:
        """The special token with which the template closes a reply, if there is one."""
        if not self.tokenizer.chat_template:
            return None
        reply = "Burnished"
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}]
        try:
            text = self._apply_template(messages, add_generation_prompt=False)
        except (TemplateError, TypeError, ValueError):
            return None
        after = text.partition(reply)[2].lstrip()
        added = self.tokenizer.added_tokens_decoder.items()
        return next(
            (n for n, token in added if token.special and after.startswith(token.content)), None
        )
