"""Building a row's prompt from its columns, with `data.prompt_template` or a known layout.

A layout is the set of columns that a published dataset uses, such as Alpaca's `instruction`,
`input` and `output`.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

from burnish.chat.choices import format_choices, parse_choices, with_choices
from burnish.chat.literals import is_blank, parse_literal, to_text
from burnish.chat.messages import ROLES, parse_messages, parse_tools
from burnish.config.fields import SourceConfig
from burnish.data.columns import (
    HIDING_ADVICE,
    Column,
    ColumnFinder,
    has_content,
    read_column,
    value_at,
)
from burnish.data.image_columns import find_image_columns, holds_images
from burnish.data.prompt_template import (
    fill_template,
    find_latex_fields,
    template_column,
    template_fields,
)
from burnish.data.readers.rows import Row
from burnish.errors import UserError
from burnish.plugins.calling import to_argument_name
from burnish.types import Prompt, ToolSchema, as_messages

Tools = tuple[ToolSchema, ...]
_Addition = Callable[[Any, Prompt], Prompt]
"""Adds a column's value to a prompt, unless the prompt already contains it."""

_NUMBERS = (int, float)
_MESSAGE_LIST_START = re.compile(r"""\[\s*\{\s*["'](?:role|content|from)["']\s*:""")
_SPEAKER = re.compile(r"\n\n(Human|Assistant):")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_TOOL_COLUMNS = ("tools", "functions")
_CHOICE_COLUMNS = ("choices", "options")
_PASSAGE_COLUMNS = ("article", "passage", "context")
_TASK_COLUMNS = (
    *_SYSTEM_COLUMNS,
    *_TOOL_COLUMNS,
    *_CHOICE_COLUMNS,
    *_PASSAGE_COLUMNS,
    "input",
    "body",
)
"""Columns that often hold a part of the task. A warning names any that the model does not see."""
_LETTER_COLUMNS = ("A", "B", "C", "D", "E")
_MBPP_COLUMNS = ("task_id", "test_imports")
_DISTINCTIVE_LENGTH = 16
"""The minimum length at which a column's text, if the prompt contains it, counts as already shown.
A shorter text may be there by chance, as the input `5` is in "Add 5 to this"."""

_EARLIER_RUN = "the version of Burnish that started this run did not show it. A new run would"
_ANSWER_COPY = "it is a copy of the answer. To show it anyway, name it in `data.prompt_template`"
_CONFIGURED_SYSTEM = "`data.system_prompt` is set. To show the column, remove that setting"
_CONFIGURED_PROMPT = (
    "`data.prompt_key` or `data.prompt_template` decides the prompt. To show it, remove those "
    "settings, or name it in the template"
)
_LATEX_FIELD = (
    "in `data.prompt_template`, its braces follow `_`, `^` or a backslash command, so they are "
    "read as LaTeX. To show it, put a space before them"
)
_UNKNOWN_IMAGES = (
    "only `image` and `images` are read as images. To show it, name it in `data.image_key`. If "
    "not, list it in `data.hidden_columns`"
)
_UNKNOWN_LAYOUT = (
    "these rows are in no layout that shows it. If it is a part of the task, name it in "
    "`data.prompt_template`. If not, list it in `data.hidden_columns`"
)


class PromptBuilder:
    """Combines a row's prompt column with the other columns that the model should see.

    Those are the fields of `data.prompt_template`, or else the columns of a published layout, such
    as Alpaca's `input`. The row's system prompt and tools are added in both cases.
    """

    def __init__(
        self,
        config: SourceConfig,
        columns: ColumnFinder,
        prompt: Column | None,
        answer: Column | None,
        *,
        detects_layouts: bool,
        has_system_prompt: bool,
    ) -> None:
        """Choose the columns to show, once for the whole source.

        Without `detects_layouts`, only the prompt's column and the template are used.
        `has_system_prompt` says that `data.system_prompt` is set, so no column replaces it.
        """
        self._prompt, self._template = prompt, config.prompt_template
        self._detects_layouts = detects_layouts
        self.fields = {
            name: template_column(name, columns, prompt, answer)
            for name in template_fields(self._template or "")
        }
        """The column of each field in the template."""
        # Search the columns that an environment takes too, since the model still sees their images.
        visible = ColumnFinder(columns.path, columns.sample).skipping(config.hidden_columns or ())
        self.image_columns = (
            find_image_columns(visible, config.image_key) if detects_layouts else []
        )
        if self._template and not self.fields and (prompt or not self.image_columns):
            raise UserError("`data.prompt_template` should hold {prompt}, or a column in braces.")
        if named := [name for name, column in self.fields.items() if column in self.image_columns]:
            raise UserError(
                f"`data.prompt_template`: {{{named[0]}}} is not text. Write <image> in its place."
            )
        used = {column for column in self.fields.values() or [prompt] if column}
        copies = [x for x in _possible_task_columns(columns) if _is_answer_copy(columns, x, answer)]
        columns = columns.skipping(column[0] for column in (*copies, answer) if column)
        additions = _find_additions(columns, prompt)
        columns = columns.skipping(column[0] for column in used)
        additions = {column: add for column, add in additions.items() if column not in used}
        system = columns.find_by_content(_SYSTEM_COLUMNS, _parse_system)
        tools = columns.find_by_content(_TOOL_COLUMNS, _has_tool_schemas)
        if prompt and prompt[1:] == ("messages",):  # OpenAI's preference format
            tools = tools or (prompt[0], "tools")
        is_configured = config.prompt_key or self._template
        self._additions = additions if detects_layouts and not is_configured else {}
        # An empty list in `input` is shown if other rows have content there, as in "Sort this
        # list". If no row has, it means that there is no input.
        self._shown_if_empty = {
            column
            for column in columns.find_all("input")
            if any(has_content(value_at(row, column)) for row in columns.sample)
        }
        self._system = system if detects_layouts and not has_system_prompt else None
        self._tools = tools if detects_layouts else None

        self.text_columns = sorted({*used, *self._additions})
        """The columns that the prompt's text is made of."""
        self.identifying_columns = self.text_columns
        """The columns that identify a row's task, for finding duplicates in another source."""
        if detects_layouts and any(_is_mbpp_task_column(columns, column) for column in used):
            # MBPP's editions have different tests for the same task, so the tests are ignored.
            tests = columns.find_all("test_list")
            self.identifying_columns = [c for c in self.text_columns if c not in tests]
        others = (*self.image_columns, self._system, self._tools)
        self.shown = [*self.text_columns, *filter(None, others)]
        self.adds_nothing = not (self._template or self._additions or self._system or self._tools)
        """Whether the model sees only the prompt's column, unchanged."""
        if detects_layouts:
            reasons = dict.fromkeys(_possible_task_columns(columns), _UNKNOWN_LAYOUT)
            reasons |= dict.fromkeys(additions, _CONFIGURED_PROMPT)
            reasons |= {column: _ANSWER_COPY for column in copies if column != answer}
            reasons |= {system: _CONFIGURED_SYSTEM} if system else {}
            reasons |= dict.fromkeys(find_latex_fields(self._template or "", columns), _LATEX_FIELD)
        else:
            reasons = dict.fromkeys(filter(None, (*additions, system, tools)), _EARLIER_RUN)
        self.left_out = {
            column: reason
            for column, reason in reasons.items()
            if column not in self.shown
            and _is_missing_from_prompts(columns.sample, prompt, column, additions.get(column))
        }
        """For each column that may be a part of the task but is not shown, the reason why."""
        if detects_layouts and not self.image_columns and config.image_key is None:
            unread = [(name,) for name, value in columns.sample[0].items() if holds_images(value)]
            known = [*self.shown, *((name,) for name in columns.skipped)]
            self.left_out |= {column: _UNKNOWN_IMAGES for column in unread if column not in known}

    def read_tools(self, row: Row) -> Tools:
        tools: Tools = _read_added_column(row, self._tools, parse_tools) if self._tools else ()
        return tools

    def has_added_text(self, row: Row) -> bool:
        """Return whether a column that is added to the prompt, such as Alpaca's `input`, has text.

        If it has, the row's prompt column may be blank.
        """
        passages = (c for c, add in self._additions.items() if add in (_append_text, _prepend_text))
        return any(has_content(value_at(row, column)) for column in passages)

    def build(self, prompt: Prompt, row: Row, tools: Tools) -> tuple[Prompt, str | None, Tools]:
        """Return a row's final prompt, its system prompt and its tools.

        `prompt` is the value of the prompt's column. The system prompt is None if the returned
        prompt already contains it. The tools are empty if the system prompt already lists their
        schemas.
        """
        if self._template:
            value_of = partial(self._field_value, last_text(prompt), row)
            prompt = with_last_text(prompt, fill_template(self._template, value_of))
        for column, add in self._additions.items():
            value = value_at(row, column)
            if has_content(value) or (column in self._shown_if_empty and not is_blank(value)):
                prompt = _read_added_column(row, column, add, prompt)
        system = _read_added_column(row, self._system, _parse_system) if self._system else None
        if isinstance(prompt, list) and prompt[0]["role"] == "system":
            own = prompt[0]["content"]
            if system and system.strip() not in own:
                prompt = [prompt[0] | {"content": f"{system}\n\n{own}"}, *prompt[1:]]
            system, instructions = None, prompt[0]["content"]
        else:
            system = None if system and _contains(prompt, system) else system
            instructions = system or ""
        # Some datasets, such as Hermes', also write the schemas into the system message.
        is_listed = (re.search(_schema_pattern(tool), instructions) for tool in tools)
        return prompt, system, () if instructions and all(is_listed) else tools

    def _field_value(self, prompt_text: str, row: Row, name: str, lettered: bool) -> Any:
        column = self.fields[name]
        value = prompt_text if column == self._prompt else value_at(row, column)
        if not isinstance(value, str) and is_blank(value):
            raise ValueError(f"`{name}` is empty, and `data.prompt_template` uses it")
        if lettered and self._detects_layouts:
            with suppress(ValueError):  # `fill_template` adds the letters to any other list.
                return format_choices(parse_choices(value))
        return value


def find_choice_column(columns: ColumnFinder) -> Column | None:
    """Return the column of multiple-choice options. Some sampled row must have at least two."""
    return columns.find_by_content(_CHOICE_COLUMNS, lambda value: len(parse_choices(value)) > 1)


def parse_prompt(value: Any, tools: Sequence[ToolSchema] = ()) -> Prompt:
    """Parse a cell as text or messages. A list of messages may be written as JSON or Python text.

    Raises `ValueError` with a message that completes a sentence starting with the column's name.
    """
    if isinstance(value, str) and value.strip():
        if value[0] not in "[{" or not _is_messages_text(value):
            return value
    elif isinstance(value, _NUMBERS) and not (isinstance(value, bool) or is_blank(value)):
        return str(value)
    messages = parse_messages(value, tools)
    for message in reversed(messages):
        if message["content"].strip() or "tool_calls" in message or "reasoning_content" in message:
            return messages
    raise ValueError("is empty. Fill it in, or remove the row")


def is_dialogue(value: Any) -> bool:
    """Return whether a cell is text with "Human:" and "Assistant:" turns, as in hh-rlhf."""
    text = value.lstrip() if isinstance(value, str) else ""
    return text.startswith("Human:") and "\n\nAssistant:" in text


def parse_dialogue(value: Any) -> Any:
    """Convert hh-rlhf's "Human:" and "Assistant:" text to messages. Other values are unchanged."""
    if not is_dialogue(value):
        return value
    # Any "Human:" after the last "Assistant:" is text that the assistant wrote.
    earlier, _, reply = value.lstrip().rpartition("\n\nAssistant:")
    parts = [*_SPEAKER.split(f"\n\n{earlier}")[1:], "Assistant", reply]
    turns = groupby(zip(parts[::2], parts[1::2], strict=True), lambda turn: turn[0])
    return [
        {"from": speaker, "value": "\n\n".join(text.strip() for _, text in run).strip()}
        for speaker, run in turns
    ]


def last_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]


def with_last_text(prompt: Prompt, text: str) -> Prompt:
    """Replace a text prompt, or the content of a chat prompt's last message, with `text`."""
    return text if isinstance(prompt, str) else [*prompt[:-1], prompt[-1] | {"content": text}]


def _is_messages_text(text: str) -> bool:
    """Return whether `text` is a serialized list of messages, or the Python `repr` of a message.

    A single JSON object always counts as plain text, since a model may be trained to write JSON.
    """
    if _MESSAGE_LIST_START.match(text):
        try:
            return any(map(_resembles_message, parse_literal(text)))
        except ValueError:  # Damaged messages must be refused, and not trained on as text.
            return True
    with suppress(ValueError):
        if text.startswith(("[", "{'")) and ("role" in text or "from" in text):
            value = parse_literal(text)
            return all(
                isinstance(item, dict)
                and str(item.get("role") or item.get("from")).lower() in ROLES
                and not item.keys().isdisjoint(("content", "value", "tool_calls"))
                for item in (value if isinstance(value, list) else [value])
            )
    return False


def _resembles_message(item: Any) -> bool:
    """Return whether `item` looks like a chat message, rather than data that is part of a prompt.

    It must be a dict with a known role, or with both the keys `role` and `content`.
    """
    if not isinstance(item, dict):
        return False
    is_known = str(item.get("role") or item.get("from")).lower() in ROLES
    return is_known or item.keys() >= {"role", "content"}


def _read_added_column(row: Row, column: Column, parse: Callable[..., Any], *arguments: Any) -> Any:
    """Call `read_column` on an auto-detected column. An error also says how to hide the column."""
    try:
        return read_column(row, column, parse, *arguments)
    except ValueError as error:
        raise ValueError(f"{error}. {HIDING_ADVICE}") from None


def _parse_system(value: Any) -> str | None:
    """Parse a system prompt, which is text or Anthropic's list of text parts."""
    if not has_content(value):
        return None
    if isinstance(value, str) and re.match(r"""\[\{["'](?:type|text)["']:""", value):
        value = parse_literal(value)
    if isinstance(value, str):
        return value
    if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        raise ValueError(f"should be the text of a system prompt, not {value!r:.80}")
    return parse_messages({"role": "system", "content": value})[0]["content"]


def _has_tool_schemas(value: Any) -> bool:
    """Return whether some tool in a cell has `parameters`, or has only a name and a description."""
    functions = [tool["function"] for tool in parse_tools(value)]
    return any("parameters" in x or x.keys() <= {"name", "description"} for x in functions)


def _schema_pattern(tool: ToolSchema) -> str:
    """Return a regular expression that finds the tool's JSON schema in a system prompt."""
    return rf"""(?s)["']name["']: *["']{re.escape(tool["function"]["name"])}["'].*properties"""


def _is_answer_copy(columns: ColumnFinder, column: Column, answer: Column | None) -> bool:
    """Return whether `column` equals the answer's column in every sampled row that fills it."""
    rows = [row for row in columns.sample if has_content(value_at(row, column))]
    return bool(answer and rows and all(value_at(x, column) == value_at(x, answer) for x in rows))


def _find_additions(columns: ColumnFinder, prompt: Column | None) -> dict[Column, _Addition]:
    """Find the columns that known layouts add to the prompt, such as Alpaca's `input`.

    Maps each column to the function that adds its value to a prompt.
    """
    if prompt is None:
        return {}
    name, find = to_argument_name(prompt[-1]), columns.find_by_content
    choices = find_choice_column(columns)
    found: list[tuple[Column | None, _Addition]] = []
    if name == "instruction":  # Alpaca and Dolly
        found += [(find([other]), _append_text) for other in ("input", "context")]
    if name == "question":
        found.append((find(["body"]), _prepend_text))  # SVAMP and ASDiv
    # Without choices, a passage may be the source of the answer, which the model has to look up.
    if name == "question" and choices:
        found.append((find(_PASSAGE_COLUMNS), _prepend_text))  # RACE and ReClor
    found.append((choices, _add_choices))
    # MBPP names its function only in the tests. Elsewhere, `test_list` may hold hidden tests.
    if _is_mbpp_task_column(columns, prompt):
        found.append((find(["test_list"]), _add_tests))
    if name == "instruction":
        found.append((find(["history"], partial(_add_history, prompt="")), _add_history))
    return {column: add for column, add in found if column}


def _is_mbpp_task_column(columns: ColumnFinder, column: Column) -> bool:
    """Return whether `column` holds the task's text in one of MBPP's layouts."""
    name = to_argument_name(column[-1])
    has_mbpp_columns = columns.find_all("code") and any(map(columns.find_all, _MBPP_COLUMNS))
    return name == "text" or (name != "test_list" and bool(has_mbpp_columns))


def _possible_task_columns(columns: ColumnFinder) -> list[Column]:
    """Return the columns whose names suggest a part of the task, except for skipped columns."""
    has_letters = {*_LETTER_COLUMNS[:2]} <= {*columns.names}  # C-Eval has a column for each choice.
    return [
        (name,)
        for name in columns.names
        if name not in columns.skipped
        and (to_argument_name(name) in _TASK_COLUMNS or (has_letters and name in _LETTER_COLUMNS))
    ]


def _is_missing_from_prompts(
    sample: Sequence[Row], prompt: Column | None, column: Column, add: _Addition | None
) -> bool:
    """Return whether some sampled row has a value in `column` that its prompt's column lacks.

    `add` is the function with which a layout would add the value to the prompt, if there is one.
    """
    for row in sample:
        if has_content(value := value_at(row, column)):
            with suppress(ValueError):
                own = parse_prompt(value_at(row, prompt)) if prompt else ""
                if add(value, own) != own if add else not _contains(own, str(value), 0):
                    return True
    return False


def _append_text(value: Any, prompt: Prompt) -> Prompt:
    if _contains(prompt, text := to_text(value)):
        return prompt
    return with_last_text(prompt, "\n\n".join(filter(None, (last_text(prompt), text))))


def _prepend_text(value: Any, prompt: Prompt) -> Prompt:
    if _contains(prompt, text := to_text(value)):
        return prompt
    return with_last_text(prompt, "\n".join(filter(None, (text, last_text(prompt)))))


def _add_choices(value: Any, prompt: Prompt) -> Prompt:
    return with_last_text(prompt, with_choices(last_text(prompt), parse_choices(value)))


def _add_tests(value: Any, prompt: Prompt) -> Prompt:
    tests = parse_literal(value) if isinstance(value, str) and value.startswith("[") else value
    lines = list(map(str, tests if isinstance(tests, list) else [tests]))
    if all(_contains(prompt, line, 0) for line in lines):
        return prompt
    parts = [last_text(prompt), "", "Your code should pass these tests:", *lines]
    return with_last_text(prompt, "\n".join(parts))


def _add_history(value: Any, prompt: Prompt) -> Prompt:
    pairs = parse_literal(value) if isinstance(value, str) else value
    if not isinstance(pairs, list) or not all(isinstance(x, list) and len(x) == 2 for x in pairs):
        raise ValueError("should be a list of [instruction, response] pairs")
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*parse_messages(turns), *as_messages(prompt)]


def _contains(prompt: Prompt, text: str, min_length: int = _DISTINCTIVE_LENGTH) -> bool:
    """Return whether `text` has at least `min_length` characters, and is in the prompt."""
    text = text.strip()
    return len(text) >= min_length and any(text in x["content"] for x in as_messages(prompt))
