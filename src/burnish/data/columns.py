"""From rows to tasks: which column is the prompt, and which the answer."""

import logging
from collections.abc import Sequence
from typing import Any

from burnish.config.schema import DataConfig
from burnish.data.files import Row
from burnish.errors import UserError, did_you_mean
from burnish.types import Prompt, Task

log = logging.getLogger(__name__)

_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
_ANSWER_COLUMNS = ("answer", "solution", "ground_truth")


def make_tasks(rows: Sequence[Row], config: DataConfig, source: str) -> list[Task]:
    """A column that some rows lack is None in those, as it would be in a Parquet file."""
    blank = dict.fromkeys(name for row in rows for name in row.values)
    columns = list(blank)
    prompt = _choose(columns, config.prompt_key, _PROMPT_COLUMNS, f"`data.prompt_key`: {source}")
    answer = _choose(columns, config.answer_key, _ANSWER_COLUMNS, f"`data.answer_key`: {source}")
    if prompt is None:
        raise UserError(
            f"{source} has no column named {' or '.join(_PROMPT_COLUMNS)}. Set `data.prompt_key` "
            f"to one of: {', '.join(columns)}."
        )
    answers = f"answers in `{answer}`" if answer else "no answers"
    log.info("%s: %d tasks, prompts in `%s`, %s.", source, len(rows), prompt, answers)
    return [
        Task(
            prompt=_prompt(row.values.get(prompt), f"{row.origin}: `{prompt}`"),
            answer=row.values.get(answer) if answer else None,
            columns=blank | row.values,
            origin=row.origin,
        )
        for row in rows
    ]


def _choose(columns: list[str], given: str | None, usual: Sequence[str], where: str) -> str | None:
    if given is not None:
        if given not in columns:
            raise UserError(f"{where} has no column `{given}`. {did_you_mean(given, columns)}")
        return given
    return next((c for name in usual for c in columns if c.strip().lower() == name), None)


def _prompt(value: Any, where: str) -> Prompt:
    if not value or (isinstance(value, str) and value.isspace()):
        raise UserError(f"{where} is empty. Fill it in, or remove the row.")
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not all(map(_is_message, value)):
        raise UserError(
            f"{where} should be text, or a list of messages with a role and content as text."
        )
    if value[-1]["role"] == "assistant":
        raise UserError(
            f"{where} ends with the assistant's turn. Remove it: the model writes that."
        )
    # Parquet gives each message every field that any has, and templates test for their presence.
    return [{name: v for name, v in message.items() if v is not None} for message in value]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(k), str) for k in ("role", "content")
    )
