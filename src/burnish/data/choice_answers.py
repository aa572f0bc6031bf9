"""Detecting whether a multiple-choice dataset's answers are labels, texts or indices."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, get_args

from burnish.chat.choices import (
    Choices,
    answer_letter,
    find_choice,
    parse_choices,
    whole_number,
    with_choices,
)
from burnish.chat.literals import is_blank
from burnish.config.fields import ChoiceAnswerKind, SourceConfig
from burnish.data.columns import HIDING_ADVICE, Column, value_at
from burnish.data.readers.rows import Row
from burnish.data.table import RowTable
from burnish.errors import UserError


class ChoiceAnswers:
    """Converts one source's multiple-choice answers to the letters that its prompts show.

    In a single row, the answer `2` may be a label, a choice's text, or an index from 0 or from 1.
    These are the answer kinds, which are the values of `data.choice_answers`. All of a source's
    answers are read as the kind that fits every row.
    """

    def __init__(
        self, config: SourceConfig, table: RowTable, choices: Column, answer: Column
    ) -> None:
        """Find the answer kinds that fit all rows. `choices` and `answer` are column paths."""
        self._choices, self._answer = choices, answer
        kinds = [config.choice_answers] if config.choice_answers else get_args(ChoiceAnswerKind)
        positions = {kind: bytearray() for kind in kinds}
        self._problem = ""
        for number, value, options in self._answered_rows(table):
            if not (fitting := _find_positions(value, options, list(positions))):
                self._problem = (
                    f"{table.origin(number)}: the answer {value!r:.60} names none of "
                    f"`{choices[0]}`, if it is read as {_list_kinds(list(positions))}. Write every "
                    f"answer in the same way. {HIDING_ADVICE}."
                )
                positions = {}
                break
            positions = {kind: positions[kind] for kind in fitting}
            for kind, position in fitting.items():
                positions[kind].append(position)
        self.fitting_kinds = list(positions)
        """The values of `data.choice_answers` with which every answer names a choice."""
        if len(set(map(bytes, positions.values()))) > 1:
            self._problem = (
                f"The answers of {config.path} are ambiguous: they name different choices if they "
                f"are read as {_list_kinds(self.fitting_kinds)}. Set `data.choice_answers` to one "
                "of these."
            )

    def check(self) -> None:
        """Raise `UserError` if no answer kind fits all rows, or if the kinds that fit disagree."""
        if self._problem:
            raise UserError(self._problem)

    def letter(self, row: Row, prompt: str) -> str | None:
        """Return the letter that `prompt` shows for a row's answer, or None if that is unknown."""
        if self._problem:
            return None
        answer, kind = value_at(row, self._answer), self.fitting_kinds[0]
        return answer_letter(answer, self._read_choices(row), kind, prompt)

    def sft_response(self, row: Row, question: str) -> str | None:
        """Return the answer's letter as the SFT target, or None to keep the answer as it is."""
        choices = self._read_choices(row)
        if choices and (
            self.fitting_kinds or whole_number(value_at(row, self._answer)) is not None
        ):
            self.check()
        if self.fitting_kinds[:1] == ["text"]:
            return None
        return self.letter(row, with_choices(question, choices))

    def _answered_rows(self, table: RowTable) -> Iterator[tuple[int, Any, Choices]]:
        """Yield the number, the answer and the choices of each row that has both."""
        for number, row in enumerate(chain.from_iterable(table.blocks())):
            answer = value_at(row, self._answer)
            if not is_blank(answer) and (choices := self._read_choices(row)):
                yield number, answer, choices

    def _read_choices(self, row: Row) -> Choices:
        with suppress(ValueError):  # Building the prompt reports a damaged cell.
            return parse_choices(value_at(row, self._choices))
        return {}


def _find_positions(answer: Any, choices: Choices, kinds: list[str]) -> dict[str, int]:
    """Read `answer` as each of `kinds`, and map the kind to the position of the choice it names.

    A kind is left out if the answer then names no choice.
    """
    found = {kind: find_choice(answer, choices, kind) for kind in kinds}
    return {kind: position for kind, position in found.items() if position is not None}


def _list_kinds(kinds: list[str]) -> str:
    return " or ".join(f"`{kind}`" for kind in kinds)
