"""Rows that hold responses to learn from. A task's answer is then a list of them, as messages."""

from collections.abc import Sequence
from typing import Any

from burnish.config.entries import SourceConfig
from burnish.data.columns import RowFormat, value_at
from burnish.data.prompts import is_blank, read_prompt
from burnish.data.readers.rows import Row
from burnish.errors import UserError
from burnish.plugins.arguments import plain_name
from burnish.types import Message, Prompt


class Demonstrations(RowFormat):
    """A conversation, all of whose assistant turns are learnt; or a prompt and its response."""

    ANSWERS = ("completion", "response", "output", "solution", "answer")

    def describe(self) -> str:
        where = f"`{'.'.join(self.answer)}`" if self.answer else "the assistant's turns"
        return f"{self.describe_prompts()}, responses in {where}"

    def read(self, row: Row) -> tuple[Prompt, Any]:
        prompt = self.own_prompt(row)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            given = self.answer and plain_name(self.answer[0]) not in ("solution", "answer")
            if given and self.answer and not is_blank(value_at(row, self.answer)):
                raise ValueError(
                    f"the prompt ends with the assistant's turn, and there is `{self.answer[0]}` "
                    "too. Keep only the one that is to be learnt"
                )
            first = next(n for n, message in enumerate(prompt) if message["role"] == "assistant")
            prompt, response = prompt[:first], prompt[first:]
            if not prompt:
                raise ValueError("the conversation starts with the assistant's turn")
        elif self.answer:
            response = _response(value_at(row, self.answer), ".".join(self.answer))
        else:
            raise ValueError(
                "there is no response to learn. End the messages with the assistant's turn, or "
                "add a `completion` column"
            )
        return self.templated(prompt, row), [response]

    def later_turns(self, answer: Any) -> Sequence[Message]:
        response: list[Message] = answer[0]
        return response[:-1]


class Preferences(RowFormat):
    """`chosen` and `rejected`: responses to a prompt, or conversations that start alike."""

    ANSWERS = ("chosen",)
    ANCHORS = ("chosen",)

    def __init__(self, config: SourceConfig, sample: list[Row], needs_prompt: bool) -> None:
        super().__init__(config, sample, needs_prompt=False)
        rejected = self.find("rejected", "data.train")
        if self.answer is None or rejected is None:
            raise UserError(
                f"{config.path} needs the columns `chosen` and `rejected`. It has: "
                f"{', '.join(sample[0]):.300}."
            )
        self._sides = (self.answer, rejected)

    def describe(self) -> str:
        return (
            f"{self.describe_prompts()}, pairs in {' and '.join(f'`{s[0]}`' for s in self._sides)}"
        )

    def read(self, row: Row) -> tuple[Prompt, Any]:
        chosen, rejected = (_response(value_at(row, side), side[0]) for side in self._sides)
        if chosen[0]["role"] == "assistant" and rejected[0]["role"] == "assistant":
            prompt = self.templated(self.own_prompt(row), row)
        else:
            pairs = zip(chosen[:-1], rejected[:-1], strict=False)
            alike = next(
                (n for n, (a, b) in enumerate(pairs) if a != b), min(len(chosen), len(rejected)) - 1
            )
            prompt = self.templated(chosen[:alike], row) if alike else ""
            chosen, rejected = chosen[alike:], rejected[alike:]
        if not prompt or {chosen[0]["role"], rejected[0]["role"]} != {"assistant"}:
            raise ValueError(
                "the pair has no prompt in common. Give a `prompt` column, or conversations that "
                "first differ in an assistant's turn"
            )
        return prompt, [chosen, rejected]

    def _untemplated_text(self, row: Row, prompt: Prompt) -> str:
        chosen, rejected = (_response(value_at(row, side), side[0]) for side in self._sides)
        if chosen[0]["role"] == "assistant" and rejected[0]["role"] == "assistant":
            return super()._untemplated_text(row, prompt)
        return chosen[len(prompt) - 1]["content"]


def _response(value: Any, name: str) -> list[Message]:
    try:
        found = read_prompt(None if is_blank(value) else value)
    except ValueError as error:
        raise ValueError(f"`{name}` {error}") from None
    messages = [{"role": "assistant", "content": found}] if isinstance(found, str) else found
    if messages[-1]["role"] != "assistant":
        raise ValueError(f"`{name}` should end with the assistant's turn")
    return messages


def shape_for(algorithm: str) -> type[RowFormat]:
    return {"sft": Demonstrations, "dpo": Preferences, "reward_model": Preferences}.get(
        algorithm, RowFormat
    )
