"""Stores what an episode's rewards saw as JSON in a rollout table, to grade it again later."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress, groupby
from typing import Any

from burnish.chat.choices import MultipleChoiceTask
from burnish.errors import UserError, first_line
from burnish.types import Episode, RewardInput, Task

_TASK_FIELDS = ("prompt", "answer", "source", "answer_letter")
_INPUT_FIELDS = ("prompt_text", "history", "message", "step", "turn_lengths")


def encode_task(task: Task) -> str:
    """Serialize a task. Its images become digests. Columns that JSON cannot hold are left out."""
    fields = {name: getattr(task, name) for name in _TASK_FIELDS if hasattr(task, name)}
    columns = {name: value for name, value in task.columns.items() if _is_json(value)}
    if task.images:  # A column of messages may hold the images as base64 text.
        columns = {name: x for name, x in columns.items() if ";base64," not in json.dumps(x)}
        fields["images"] = [image.digest for image in task.images]
    return json.dumps(fields | {"columns": columns}, default=str)


def encode_reward_input(episode: Episode, task: Task) -> str:
    """Serialize the fields of an episode's `RewardInput` that have no column of their own.

    Returns `null` if no reward function saw the episode.
    """
    if (item := episode.reward_input) is None:
        return "null"
    own_prompt = {} if item.task.prompt == task.prompt else {"prompt": item.task.prompt}
    return json.dumps(
        {name: getattr(item, name) for name in _INPUT_FIELDS} | own_prompt, default=str
    )


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def read_group(rows: list[Mapping[str, Any]], origin: str) -> list[RewardInput]:
    """Rebuild each episode's `RewardInput` from one group's rows of a rollout table.

    `origin` is the location of the first row, for messages. An episode that was never graded, as
    after a crash, gets the finish reason `error`.
    """
    try:
        fields = json.loads(rows[0]["task"])
        fields.pop("images", None)  # The run stores only thumbnails, which a reward cannot use.
        task = (MultipleChoiceTask if "answer_letter" in fields else Task)(origin=origin, **fields)
        return [_read_episode(list(x), task) for _, x in groupby(rows, lambda row: row["sample"])]
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise UserError(
            f"{origin}: this is not the start of a whole group of saved rollouts "
            f"({first_line(error)}). To grade each row as plain text, add --response response."
        ) from None


def _read_episode(rows: list[Mapping[str, Any]], task: Task) -> RewardInput:
    first = rows[0]
    if (fields := json.loads(first["reward_input"])) is None:
        return RewardInput(task, first["response"], finish="error")
    task = replace(task, prompt=fields.pop("prompt", task.prompt))
    tokens = tuple(x for row in rows for x in compress(row["response_ids"], row["response_mask"]))
    return RewardInput(task, first["graded_response"], tokens, first["finish"], **fields)
