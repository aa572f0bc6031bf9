"""From rows to tasks: which column is the prompt, and which the answer."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from burnish.config.entries import SourceConfig
from burnish.data.prompts import fields_of, fill, is_blank, read_prompt
from burnish.data.readers.rows import Hints, Row
from burnish.errors import UserError, did_you_mean
from burnish.plugins.arguments import plain_name
from burnish.types import Message, Prompt

_PROMPTS = ("prompt", "question", "problem", "messages", "conversations")
_WORKED = re.compile(r"(?:^|\s)#### *(-?\$?[\d.][\d.,/]*)\s*$")

Column = tuple[str, ...]
"""A column's name, then any names inside its value."""


class RowFormat:
    ANSWERS: ClassVar[tuple[str, ...]] = (
        "reward_model.ground_truth",
        "answer",
        "final_answer",
        "expected_answer",
        "ground_truth",
        "solution",
    )
    ANCHORS: ClassVar[tuple[str, ...]] = ()
    """Names besides the prompt's by which a header can be known."""

    @classmethod
    def hints(cls, config: SourceConfig, anchors: Sequence[str]) -> Hints:
        prompts = [config.prompt_key] if config.prompt_key else _PROMPTS
        fields = fields_of(config.prompt_template or "")
        first = {*map(plain_name, (*prompts, *fields, *anchors, *cls.ANCHORS))}
        first |= {name.partition(".")[0] for name in first}
        second = {*map(plain_name, [config.answer_key] if config.answer_key else cls.ANSWERS)}
        return Hints(
            config.encoding,
            is_prompt=lambda name: plain_name(name) in first,
            is_answer=lambda name: plain_name(name) in second,
        )

    def __init__(self, config: SourceConfig, sample: Sequence[Row], needs_prompt: bool) -> None:
        """Each row of `sample` has all the columns."""
        self._path, self._sample = config.path, sample
        self._needs_prompt = needs_prompt
        self.prompt = self._choose(config.prompt_key, _PROMPTS, "data.prompt_key")
        self.answer = self._choose(config.answer_key, self.ANSWERS, "data.answer_key")
        self._template = config.prompt_template
        self._fields = {name: self._field(name) for name in fields_of(self._template or "")}
        if self._template and not self._fields:
            raise UserError("`data.prompt_template` should hold {prompt}, or a column in braces.")
        if self.prompt is None and not self._template and needs_prompt:
            raise UserError(
                f"{self._path} has no column named {' or '.join(_PROMPTS[:4])}. Set "
                f"`data.prompt_key` to one of: {', '.join(sample[0]):.300}."
            )

    def describe_prompts(self) -> str:
        if self._template:
            return f"prompts from a template of {', '.join(f'`{n}`' for n in self._fields)}"
        return f"prompts in `{'.'.join(self.prompt)}`" if self.prompt else "no column of prompts"

    def describe(self) -> str:
        prompt = self.describe_prompts()
        if self.answer:
            return f"{prompt}, answers in `{'.'.join(self.answer)}`"
        with suppress(ValueError):
            if self.read(self._sample[0])[1] is not None:
                return f"{prompt}, answers in their last messages"
        return f"{prompt}, no answers"

    def read(self, row: Row) -> tuple[Prompt, Any]:
        """The prompt and the answer. Raises `ValueError`, which says what is wrong."""
        answer = value_at(row, self.answer) if self.answer else None
        prompt = self.own_prompt(row)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            if self.answer or len(prompt) == 1 or prompt[-2]["role"] == "assistant":
                raise ValueError(
                    "the prompt ends with the assistant's turn. Remove it: the model writes that"
                )
            answer = prompt.pop()["content"]
        if isinstance(answer, str) and "####" in answer:
            worked = _WORKED.search(answer[-200:])
            answer = worked[1] if worked else answer
        return self.templated(prompt, row), None if is_blank(answer) else answer

    def alternate_prompts(self, row: Row, prompt: Prompt, answer: Any) -> Sequence[Prompt]:
        """Return the other forms that this row's prompt may have in another source.

        `prompt` and `answer` are what `read` gave. One form is the prompt without the fixed text
        of `data.prompt_template`.
        """
        if not self._template:
            return ()
        text = self._untemplated_text(row, prompt)
        columns = sorted(set(self._fields.values()))
        bare = "\n".join(str(text if c == self.prompt else value_at(row, c)) for c in columns)
        return [bare if isinstance(prompt, str) else [*prompt[:-1], prompt[-1] | {"content": bare}]]

    def later_turns(self, answer: Any) -> Sequence[Message]:
        """Return the turns between a row's prompt and the last response that it teaches."""
        return ()

    def _untemplated_text(self, row: Row, prompt: Prompt) -> str:
        """Return the text that `{prompt}` stood for when the template made `prompt`."""
        own = self.own_prompt(row)
        return own if isinstance(own, str) else own[len(prompt) - 1]["content"]

    def own_prompt(self, row: Row) -> Prompt:
        """What its column holds, if that is used."""
        if not self.prompt or (self._template and self.prompt not in self._fields.values()):
            return ""
        value = value_at(row, self.prompt)
        try:
            return read_prompt(value) if self._needs_prompt or not is_blank(value) else ""
        except ValueError as error:
            raise ValueError(f"`{'.'.join(self.prompt)}` {error}") from None

    def templated(self, prompt: Prompt, row: Row) -> Prompt:
        """Of messages, it is the last that is rewritten."""
        if not self._template:
            return prompt
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]

        def value_of(name: str) -> Any:
            column = self._fields[name]
            value = text if column == self.prompt else value_at(row, column)
            if not isinstance(value, str) and is_blank(value):
                raise ValueError(f"`{name}` is empty, and `data.prompt_template` uses it")
            return value

        filled = fill(self._template, value_of)
        return (
            filled if isinstance(prompt, str) else [*prompt[:-1], prompt[-1] | {"content": filled}]
        )

    def _field(self, name: str) -> Column:
        key = "data.prompt_template"
        column = self.prompt if name == "prompt" and self.prompt else self.find(name, key)
        if column is None:
            raise UserError(
                f"`{key}`: {self._path} has no column `{name}`. "
                f"{did_you_mean(name, self._sample[0])} For the text itself, write {{{{{name}}}}}."
            )
        if column == self.answer:
            raise UserError(
                f"`{key}`: {{{name}}} would show the model the answer. For the text itself, write "
                f"{{{{{name}}}}}."
            )
        return column

    def _choose(self, given: str | None, usual: Sequence[str], key: str) -> Column | None:
        if given is None:
            found = [column for name in usual if (column := self.find(name, key))]
            return next(filter(self._is_filled, found), next(iter(found), None))
        if (column := self.find(given, key)) is None:
            hint = did_you_mean(given, self._sample[0])
            raise UserError(f"`{key}`: {self._path} has no column `{given}`. {hint}")
        return column

    def find(self, name: str, key: str) -> Column | None:
        """Whatever its case and spaces. `key` is the setting that would settle a doubt."""
        for top, *inside in dict.fromkeys([(name,), tuple(name.split("."))]):
            alike = [column for column in self._sample[0] if plain_name(column) == plain_name(top)]
            if len(alike) > 1 and top not in alike:
                listed = " and ".join(f"`{column}`" for column in alike)
                raise UserError(f"{self._path} has the columns {listed}. Name one in `{key}`.")
            if alike:
                column = (top if top in alike else alike[0], *inside)
                return column if not inside or self._is_filled(column) else None
        return None

    def _is_filled(self, column: Column) -> bool:
        return any(value_at(row, column) is not None for row in self._sample)


def value_at(row: Mapping[str, Any], column: Column) -> Any:
    value = row[column[0]]
    for name in column[1:]:
        if isinstance(value, str):  # a table's cell may hold JSON
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        value = value.get(name) if isinstance(value, dict) else None
    return value
