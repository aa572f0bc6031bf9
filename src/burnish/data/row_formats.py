"""Row formats: how a dataset's row is read as a prompt and a training target.

For RL, the target is a reference answer. For SFT and preference data, a task's `answer` is a list
of responses, and each response is a list of messages.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Protocol

from burnish.chat.literals import is_blank
from burnish.config.fields import SourceConfig
from burnish.data.choice_answers import ChoiceAnswers
from burnish.data.columns import Column, ColumnFinder, read_column, takes_column, value_at
from burnish.data.prompt_template import template_fields
from burnish.data.prompts import (
    PromptBuilder,
    Tools,
    find_choice_column,
    is_dialogue,
    last_text,
    parse_dialogue,
    parse_prompt,
    with_last_text,
)
from burnish.data.readers.rows import ReaderOptions, Row
from burnish.data.table import RowTable
from burnish.errors import UserError
from burnish.plugins.calling import to_argument_name
from burnish.types import Message, Prompt, Task, as_messages

_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "conversations")
_LAYOUT_PROMPTS = ("instruction", "input.messages", "question_stem", "conversation", "input")
_CHOICE_ANSWERS = ("answerKey", "answer_key", "correct", "correct_answer")
_LAYOUT_HEADERS = {*_LAYOUT_PROMPTS, "test_list", "chosen", "preferred_output"}
_REJECTED_COLUMNS = ("rejected", "non_preferred_output")
_TABLE_FILE = re.compile(r"\.(?:csv|tsv|txt|xlsx)\b", re.IGNORECASE)
_TITLE_ADVICE = (
    " If those are the cells of a title above the header, start each title line with `#`."
)
_GSM8K_ANSWER = re.compile(r"(?:^|\s)#### *(-?\$?[\d.][\d.,/]*)\s*$")


class RowMigration(Protocol):
    """How an earlier version of Burnish read rows, so that its runs resume with the same split."""

    @property
    def removes_overlap(self) -> bool:
        """Whether held-out prompts were removed from the training data."""

    @property
    def header_names(self) -> Sequence[str]:
        """The column names that marked a table's header, besides the usual prompt columns."""

    def find_header(
        self, head: list[str], delimiters: str, options: ReaderOptions
    ) -> tuple[int, str] | None:
        """Return the index of a CSV file's header among its first lines, and its delimiter."""

    def parse_prompt(self, value: Any, tools: Tools, /) -> Prompt:
        """Parse a prompt as the earlier version did, since the split depends on prompt hashes."""

    def upgrade_task(self, task: Task, /) -> Task:
        """Normalize the messages of a task that `parse_prompt` parsed, as new runs do."""


class RowFormat:
    """Reads a prompt and a reference answer from each row of an RL dataset.

    `prompt` and `answer` are the columns that were configured or detected, or None.
    """

    ANSWER_COLUMNS: ClassVar[tuple[str, ...]] = (
        "reward_model.ground_truth",
        "answer",
        "final_answer",
        "expected_answer",
        "ground_truth",
        "solution",
    )
    """The column names that are tried for the answer, in order."""

    @classmethod
    def reader_options(
        cls, config: SourceConfig, expected_columns: Sequence[str], migration: RowMigration | None
    ) -> ReaderOptions:
        """Return the text encoding, and the column names by which a reader finds a header row."""
        names = [config.prompt_key] if config.prompt_key else [*_PROMPT_COLUMNS]
        names += [*template_fields(config.prompt_template or ""), *expected_columns]
        names += migration.header_names if migration else ()
        prompt_names = {*map(to_argument_name, names)}
        prompt_names |= {name.partition(".")[0] for name in prompt_names}
        layout_names = set() if migration or config.prompt_key else _LAYOUT_HEADERS
        answers = [config.answer_key] if config.answer_key else cls.ANSWER_COLUMNS
        answer_names = {*map(to_argument_name, answers)}
        return ReaderOptions(
            config.encoding,
            is_prompt=lambda name: to_argument_name(name) in prompt_names | layout_names,
            is_answer=lambda name: to_argument_name(name) in answer_names,
            is_main_prompt=lambda name: to_argument_name(name) in prompt_names,
            find_header=migration.find_header if migration else None,
        )

    def __init__(
        self,
        config: SourceConfig,
        table: RowTable,
        needs_prompt: bool,
        env_columns: Collection[str] | None,
        migration: RowMigration | None,
        has_system_prompt: bool,
    ) -> None:
        """Choose the columns of the rows in `table`. `DataSource` describes the other arguments."""
        self._config, self._needs_prompt = config, needs_prompt
        self._detects_layouts = not migration
        self._parse = migration.parse_prompt if migration else parse_prompt
        # An environment decides how to show the columns that it takes.
        by_env = [] if needs_prompt else [x for x in table.columns if takes_column(env_columns, x)]
        self.columns = columns = ColumnFinder(config.path, table.sample(), by_env)
        visible = columns.skipping(config.hidden_columns or ())
        find = columns.find_for_setting
        self.prompt = find("data.prompt_key", config.prompt_key, _PROMPT_COLUMNS)
        self.answer = find("data.answer_key", config.answer_key, self.ANSWER_COLUMNS)
        self._choices = find_choice_column(visible) if self._detects_layouts else None
        self._has_conversation_column = False
        """Whether `prompt` was chosen because it holds whole conversations, with their replies."""
        if self._detects_layouts:
            self._detect_layout()
        self.builder = PromptBuilder(
            config,
            visible,
            self.prompt,
            self.answer,
            detects_layouts=self._detects_layouts,
            has_system_prompt=has_system_prompt,
        )
        self._reads_prompt = self.prompt in self.builder.text_columns
        self._check_columns()
        self._check_hidden_columns()
        self.choice_answers: ChoiceAnswers | None = None
        """Converts the answers to letters, if the rows are multiple-choice questions."""
        if self._choices and self.answer:
            self.choice_answers = ChoiceAnswers(config, table, self._choices, self.answer)

    def describe(self) -> str:
        """Say where the prompts and answers come from, for the log."""
        prompts = self._describe_prompts()
        if self.answer:
            return f"{prompts}, answers in `{'.'.join(self.answer)}`"
        with suppress(ValueError):
            if self.read(self.columns.sample[0])[1] is not None:
                return f"{prompts}, answers in their last messages"
        return f"{prompts}, no answers"

    def describe_columns(
        self,
        by_reward: Collection[str] | None,
        by_env: Collection[str] | None,
        by_curriculum: Collection[str] = (),
    ) -> list[str]:
        """Say which columns the model sees, which only other code sees, and which are unused.

        `by_reward` and `by_env` are the parameter names of the rewards and of the environment. Each
        is None if its functions take `columns` or `**kwargs`.
        """
        remaining, lines = self.columns.names, []
        for reader, taken in (
            ("The model sees", [column[0] for column in self._model_columns()]),
            ("The environment sees", self._columns_taken_by(by_env)),
            ("Only the reward sees", self._columns_taken_by(by_reward)),
            ("The curriculum groups by", by_curriculum),
            ("Nothing uses", self.columns.names),
        ):
            if names := [name for name in remaining if takes_column(taken, name)]:
                lines.append(f"{reader}: {', '.join(f'`{name}`' for name in names):.1000}.")
                remaining = [name for name in remaining if name not in names]
        return lines

    def read(self, row: Row) -> tuple[Prompt, Any, str | None, Tools]:
        """Return a row's prompt, answer, system prompt and tools, or raise `ValueError`."""
        if self.builder.adds_nothing:
            prompt, answer = self._read_prompt_and_answer(row, ())
            return prompt, answer, None, ()
        tools = self.builder.read_tools(row)
        prompt, answer = self._read_prompt_and_answer(row, tools)
        prompt, system, tools = self.builder.build(prompt, row, tools)
        return prompt, answer, system, tools

    def without_fixed_text(self, row: Row, prompt: Prompt) -> Prompt:
        """Return the row's final `prompt` without the text that a template or a layout adds."""
        own = last_text(self._read_prompt_and_answer(row, ())[0])
        columns = self.builder.identifying_columns
        values = (own if c == self.prompt else value_at(row, c) for c in columns)
        return with_last_text(prompt, "\n".join(str(x) for x in values if x is not None))

    def responses(self, answer: Any) -> list[list[Message]]:
        """Return the responses that a row's `answer` holds, if the algorithm learns from any."""
        return []

    def later_turns(self, answer: Any) -> Sequence[Message]:
        """Return the turns that lie between a row's prompt and its last trained response."""
        return ()

    def _read_prompt_and_answer(self, row: Row, tools: Tools) -> tuple[Prompt, Any]:
        """Return a row's prompt, before any template or other column is applied, and its answer.

        If the prompt ends in an assistant's turn, that turn is removed and becomes the answer.
        """
        answer = value_at(row, self.answer) if self.answer else None
        prompt = self._read_prompt_column(row, tools)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            if self.answer or len(prompt) == 1 or prompt[-2]["role"] == "assistant":
                raise ValueError(
                    "the prompt ends with the assistant's turn. Remove it: the model writes that"
                )
            reply = prompt.pop()
            answer = reply["content"] if reply["content"].strip() else reply.get("tool_calls")
        if isinstance(answer, str) and "####" in answer:
            marked = _GSM8K_ANSWER.search(answer[-200:])
            answer = marked[1] if marked else answer
        return prompt, None if is_blank(answer) else answer

    def _read_prompt_column(self, row: Row, tools: Tools) -> Prompt:
        """Return the value of the prompt's column, or "" if that column is unused."""
        if not (self.prompt and self._reads_prompt):
            return ""
        value = value_at(row, self.prompt)
        try:
            return self._parse(
                parse_dialogue(value) if self._has_conversation_column else value, tools
            )
        except ValueError as error:
            if is_blank(value) and (not self._needs_prompt or self.builder.has_added_text(row)):
                return ""
            raise ValueError(f"`{'.'.join(self.prompt)}` {error}") from None

    def _detect_layout(self) -> None:
        """Look for a missing prompt or answer under the names that published datasets use."""
        template, detect = self._config.prompt_template, self.columns.find_by_content
        answers = [*_CHOICE_ANSWERS] if self._choices else []
        if self.prompt is None and (not template or "prompt" in template_fields(template)):
            names = [*_LAYOUT_PROMPTS, *(["text"] if self.columns.find_all("test_list") else [])]
            found = detect(names, parse_prompt)
            self.prompt = None if found == self.answer else found
            answers += ["output", "response"]
            if not (self.prompt or self.answer):
                self._find_conversation_column(["chosen"])
        if not (self.answer or self._has_reply()):
            self.answer = detect(answers)

    def _find_conversation_column(self, names: Sequence[str]) -> None:
        """Take the prompt from the first of these columns that holds whole conversations."""
        if column := self.columns.find_by_content(names, _is_conversation):
            self.prompt, self._has_conversation_column = column, True

    def _has_reply(self) -> bool:
        """Return whether the prompt's column holds conversations that end with a reply."""
        value = self.prompt and value_at(self.columns.sample[0], self.prompt)
        if is_dialogue(value) and not self._has_conversation_column:
            return False  # In an ordinary prompt column, "Human:" and "Assistant:" are only text.
        return _is_conversation(value)

    def _check_columns(self) -> None:
        if self.prompt is None and not self._config.prompt_template and self._needs_prompt:
            raise UserError(
                f"{self._config.path} has no column of prompts, such as `prompt` or `messages`. "
                f"Set `data.prompt_key` to one of: {self._list_columns()}"
            )

    def _list_columns(self) -> str:
        """List the column names for an error message.

        For a CSV or Excel file, this adds advice in case a title line was mistaken for the header.
        """
        is_table = _TABLE_FILE.search(self._config.path)
        return f"{', '.join(self.columns.names):.300}.{_TITLE_ADVICE if is_table else ''}"

    def _check_hidden_columns(self) -> None:
        hidden = {*map(to_argument_name, self._config.hidden_columns or ())}
        for name, *_ in self._model_columns() if hidden else ():
            if to_argument_name(name) in hidden:
                raise UserError(
                    f"`data.hidden_columns` lists `{name}`, but the prompts or responses of "
                    f"{self._config.path} come from it. Name another column in `data.prompt_key`, "
                    "`data.answer_key` or `data.prompt_template`."
                )

    def _describe_prompts(self) -> str:
        if fields := self.builder.fields:
            return f"prompts from a template of {', '.join(f'`{name}`' for name in fields)}"
        if self._config.prompt_template:
            return "one prompt for all images"
        return f"prompts in `{'.'.join(self.prompt)}`" if self.prompt else "no column of prompts"

    def _model_columns(self) -> list[Column]:
        return self.builder.shown

    def _columns_taken_by(self, parameters: Collection[str] | None) -> Collection[str] | None:
        """Return a function's `parameters`, with `answer` replaced by the answer column's name."""
        if parameters is None or "answer" not in parameters or not self.answer:
            return parameters
        return [*(name for name in parameters if name != "answer"), self.answer[0]]

    def _read_response(self, value: Any, tools: Tools) -> list[Message]:
        """Parse a cell as messages that end with an assistant turn."""
        found = self._parse(value, tools)
        messages = [Message(role="assistant", content=found)] if isinstance(found, str) else found
        if messages[-1]["role"] != "assistant":
            raise ValueError("should end with the assistant's turn")
        return messages


class SftFormat(RowFormat):
    """SFT rows: a prompt and a response, or a conversation. Every assistant turn is trained."""

    ANSWER_COLUMNS = ("completion", "response", "output", "solution", "answer")

    def describe(self) -> str:
        where = f"`{'.'.join(self.answer)}`" if self.answer else "the assistant's turns"
        return f"{self._describe_prompts()}, responses in {where}"

    def responses(self, answer: Any) -> list[list[Message]]:
        return answer

    def later_turns(self, answer: Any) -> Sequence[Message]:
        response: list[Message] = answer[0]
        return response[:-1]

    def _read_prompt_and_answer(self, row: Row, tools: Tools) -> tuple[Prompt, Any]:
        prompt = self._read_prompt_column(row, tools)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            given = self.answer and to_argument_name(self.answer[0]) not in ("solution", "answer")
            if given and self.answer and not is_blank(value_at(row, self.answer)):
                raise ValueError(
                    f"the prompt ends with the assistant's turn, and there is `{self.answer[0]}` "
                    "too. Keep only the one to train on"
                )
            first = next(n for n, message in enumerate(prompt) if message["role"] == "assistant")
            if not first:
                raise ValueError("the conversation starts with the assistant's turn")
            return prompt[:first], [prompt[first:]]
        if not self.answer:
            raise ValueError(
                "there is no response to learn. End the messages with the assistant's turn, or "
                "add a `completion` column"
            )
        response = read_column(row, self.answer, self._read_response, tools)
        adds_choices = self._choices in self.builder.text_columns and not self.builder.fields
        if adds_choices and self.choice_answers:
            letter = self.choice_answers.sft_response(row, last_text(prompt))
            response[-1]["content"] = letter or response[-1]["content"]
        return prompt, [response]

    def _detect_layout(self) -> None:
        super()._detect_layout()
        if self.answer or self._has_reply():
            return
        if not (self._config.prompt_key or self._config.prompt_template):
            self._find_conversation_column(["messages", "conversations", "chosen"])
        if not self._has_conversation_column:
            code = ["code"] if self.columns.find_all("test_list") else []
            self.answer = self.columns.find_by_content([*code, *PreferenceFormat.ANSWER_COLUMNS])

    def _model_columns(self) -> list[Column]:
        trains_answer = self.answer and not self._has_reply()
        return [*self.builder.shown, *([self.answer] if self.answer and trains_answer else [])]


class PreferenceFormat(RowFormat):
    """Preference rows, with `chosen` and `rejected` columns, or OpenAI's names for them.

    Each column holds a response to the row's prompt, or a whole conversation. For conversations,
    the prompt is the messages that both start with.
    """

    ANSWER_COLUMNS = ("chosen", "preferred_output")

    def describe(self) -> str:
        columns = " and ".join(f"`{column[0]}`" for column in self._pair)
        return f"{self._describe_prompts()}, pairs in {columns}"

    def responses(self, answer: Any) -> list[list[Message]]:
        return answer

    def _check_columns(self) -> None:
        rejected = self.columns.find_for_setting("data.train", None, _REJECTED_COLUMNS)
        if self.answer is None or rejected is None:
            raise UserError(
                f"{self._config.path} needs the columns `chosen` and `rejected`. It has: "
                f"{self._list_columns()}"
            )
        self._pair, self._needs_prompt = (self.answer, rejected), False

    def _read_prompt_and_answer(self, row: Row, tools: Tools) -> tuple[Prompt, Any]:
        chosen, rejected = (read_column(row, c, self._read_pair_column, tools) for c in self._pair)
        if chosen[0]["role"] == "assistant" and rejected[0]["role"] == "assistant":
            prompt = self._read_prompt_column(row, tools)
            has_prompt = bool(prompt or (self._config.prompt_template and not self.builder.fields))
            has_prompt |= any(c != self.prompt for c in self.builder.text_columns)
        else:
            last = min(len(chosen), len(rejected)) - 1
            shared = next((n for n in range(last) if chosen[n] != rejected[n]), last)
            prompt = self._with_earlier_turns(chosen[:shared], row, tools)
            chosen, rejected = chosen[shared:], rejected[shared:]
            has_prompt = shared > 0
        if not has_prompt or {chosen[0]["role"], rejected[0]["role"]} != {"assistant"}:
            raise ValueError(
                "the pair has no prompt in common. Give a `prompt` column, or conversations that "
                "first differ in an assistant's turn"
            )
        return prompt, [chosen, rejected]

    def _with_earlier_turns(self, shared: list[Message], row: Row, tools: Tools) -> list[Message]:
        """Prepend to a pair's `shared` turns any earlier messages from the prompt column.

        Some datasets have the system message or the earlier turns only in that column.
        """
        own = self._read_prompt_column(row, tools) if self._detects_layouts and shared else ""
        if isinstance(own, str) or shared[0]["role"] == "system":
            return shared
        if own[-len(shared) :] == shared:
            return own
        return [own[0], *shared] if own[0]["role"] == "system" else shared

    def _read_pair_column(self, value: Any, tools: Tools) -> list[Message]:
        # If the row has a prompt column, text that starts with "Human:" may be a script that the
        # assistant wrote. It is then split into turns only if it starts with hh-rlhf's blank line.
        if self._detects_layouts and (not self.builder.text_columns or str(value)[:2] == "\n\n"):
            value = parse_dialogue(value)
        return self._read_response(value, tools)

    def _model_columns(self) -> list[Column]:
        is_used = any(map(self._uses_prompt_column, self.columns.sample))
        return [*(c for c in self.builder.shown if is_used or c != self.prompt), *self._pair]

    def _uses_prompt_column(self, row: Row) -> bool:
        """Return whether the row's prompt contains the text of the prompt column.

        It may not, because a pair of whole conversations takes its prompt from the turns that
        `chosen` and `rejected` share.
        """
        with suppress(ValueError):
            own = last_text(self._read_prompt_column(row, ())).strip()
            prompt, _ = self._read_prompt_and_answer(row, ())
            return bool(own) and any(own in x["content"] for x in as_messages(prompt))
        return False


def row_format_for(algorithm: str) -> type[RowFormat]:
    """Return the row format that an algorithm trains on."""
    formats = {"sft": SftFormat, "dpo": PreferenceFormat, "reward_model": PreferenceFormat}
    return formats.get(algorithm, RowFormat)


def _is_conversation(value: Any) -> bool:
    """Return whether a cell holds both a prompt and the assistant's reply to it."""
    with suppress(ValueError):
        if isinstance(found := parse_prompt(parse_dialogue(value)), list):
            return found[0]["role"] != "assistant" and found[-1]["role"] == "assistant"
    return False
