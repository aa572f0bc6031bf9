"""Reads the formats that earlier versions of Burnish stored. Only this module knows about them.

Format 1 has no checksums, no pinned date and no fingerprints of a model's files. It fingerprints a
function only by its own code, and uses the first version of the data split. Its `model/` does not
record its step. A resume rewrites `run.json` in the current format. Existing checkpoints are never
rewritten.

Versions 1 and 2 of the data split add no column to the prompt unless a template names it. They hash
a message's tool calls and other fields as the file has them, and join its text parts directly.
"""

import csv
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from burnish.chat.literals import is_blank
from burnish.chat.messages import parse_messages, parse_tools
from burnish.config.algorithm import AlgorithmConfig
from burnish.config.schema import DataConfig
from burnish.plugins.finding import Plugin
from burnish.plugins.serialization import code_digest
from burnish.redaction import public_name
from burnish.types import Message, Prompt, Task

_SPLIT_2_MESSAGES = re.compile(r"""\[\s*\{\s*(["'])(?:role|content|from)\1\s*:""")
_FORMAT_1_CHECKPOINT_FILE = re.compile(
    r"(critic/)?(shards/[^/]+|(model|adapter_model|optimizer|trained)[-\w]*\.safetensors[.\w]*"
    r"|(adapter_config|added_tokens|config|generation_config|loop|special_tokens_map)\.json"
    r"|(chat_template|merges|tokenizer|tokenizer_config|vocab)\.\w+)"
)


def upgrade_identity(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the fields of a `run.json` to the current format."""
    if fields["format"] == 1:
        renamed = {"code_fingerprints" if k == "rewards" else k: x for k, x in fields.items()}
        digests: dict[str, Any] = {"secret_digests": {}, "value_digests": {}}
        return {"split_version": 1, "template_date": None} | digests | renamed
    return fields


def upgrade_manifest(fields: dict[str, Any], present: Iterable[str]) -> dict[str, Any]:
    """Convert the fields of a `checkpoint.json`. `present` names the files in its folder."""
    if fields["format"] == 1:
        written = filter(_FORMAT_1_CHECKPOINT_FILE.fullmatch, present)
        return {"sha256": dict.fromkeys(written)} | fields
    return fields


def lists_every_file(checksums: Mapping[str, str | None]) -> bool:
    """Whether a manifest's `checksums` reliably list all the files of its checkpoint.

    This is False for format 1, which has no checksums. `upgrade_manifest` only guesses its files.
    """
    return all(checksums.values())


def has_same_weights(model: Path, fresh_export: Path) -> bool:
    """Whether a `model/` that has no manifest holds the same weights as `fresh_export`.

    In format 1, a run that was extended with more steps kept its old `model/` until it had exported
    a new one. That export may have failed, so only the weights show whether `model/` is up to date.
    """
    import numpy
    from safetensors import SafetensorError, safe_open

    def open_tensors(folder: Path) -> dict[str, Any]:
        files = [safe_open(file, "np") for file in folder.glob("model*.safetensors")]
        return {name: file for file in files for name in file.keys()}  # noqa: SIM118

    try:
        old, new = open_tensors(model), open_tensors(fresh_export)
        # Merging an adapter on another processor may round differently.
        return old.keys() == new.keys() and all(
            numpy.allclose(old[name].get_tensor(name), file.get_tensor(name), rtol=1e-6, atol=1e-8)
            for name, file in new.items()
        )
    except (SafetensorError, OSError, TypeError, ValueError):  # damaged, or converted by the user
        return False


def upgrade_metric_name(name: str) -> str:
    """Remove credentials from a metric name. Format 1 used a data source's whole URL in it."""
    return public_name(name) if "://" in name else name


def matches_old_fingerprint(stored: str, function: Plugin | None) -> bool:
    """Whether `stored` is the fingerprint that format 1 would have made of `function`."""
    return function is not None and stored == code_digest(function)


def migrate_data_config(data: DataConfig, split_version: int) -> DataConfig:
    """Adapt `data` to a run's `split_version`. Versions before 4 did not detect image columns."""
    ignores_images = split_version < 4 and data.image_key is None
    return data.model_copy(update={"image_key": ""}) if ignores_images else data


def row_migration(split_version: int, algorithm: AlgorithmConfig) -> "_OldRowReading | None":
    """Return how a run with an earlier `split_version` read rows, or None for the current one."""
    return _OldRowReading(split_version > 1, algorithm) if split_version < 3 else None


class _OldRowReading(NamedTuple):
    """Reads data rows as versions 1 and 2 of the data split did. It is a `RowMigration`."""

    removes_overlap: bool
    algorithm: AlgorithmConfig

    @property
    def header_names(self) -> tuple[str, ...]:
        return ("chosen",) if self.algorithm.name in ("dpo", "reward_model") else ()

    def find_header(self, head: list[str], delimiters: str, options: Any) -> tuple[int, str] | None:
        """Return the index of a CSV file's header among its first lines, and its delimiter.

        These versions took the first line that names a prompt and an answer, whatever was above it.
        """
        lines = [
            (number, delimiter, cells, sum(bool(cell.strip()) for cell in cells))
            for number, line in enumerate(head[:50])
            for delimiter in dict.fromkeys(delimiters)
            if line.strip(' \n",;\t|')
            for cells in csv.reader([line], delimiter=delimiter)
        ]
        ranked = []
        for number, delimiter, cells, width in lines:
            above = [(c, w) for n, d, c, w in lines if n < number and d == delimiter]
            below_titles = all(w < max(width, 2) or c[0][:1] == "#" for c, w in above)
            has_answer = any(map(options.is_answer, cells))
            is_named = any(map(options.is_prompt, cells)) and (has_answer or below_titles)
            rank = (0 if has_answer else 1) if is_named else (2 if width > 1 else 3)
            ranked.append(((rank, number, -width), (number, delimiter)))
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def parse_prompt(self, value: Any, tools: Any) -> Prompt:
        if is_blank(value) or value == []:
            raise ValueError("is empty. Fill it in, or remove the row")
        if isinstance(value, str) and _SPLIT_2_MESSAGES.match(value):
            value = json.loads(value)
        if not isinstance(value, list | dict):
            return str(value)
        try:
            return list(map(_parse_split_2_message, value if isinstance(value, list) else [value]))
        except (AttributeError, KeyError, TypeError):
            raise ValueError("is not in a form that this run could have started with") from None

    def upgrade_task(self, task: Task) -> Task:
        """Normalize the task's messages. A row that would be refused today stays as it was read."""
        with suppress(ValueError):
            if self.algorithm.name in ("sft", "dpo"):
                task = replace(task, tools=parse_tools(task.columns.get("tools")))
            if isinstance(task.prompt, list):
                task = replace(task, prompt=parse_messages(task.prompt, task.tools))
            if self.algorithm.offline:
                task = replace(task, answer=[parse_messages(x, task.tools) for x in task.answer])
        return task


def _parse_split_2_message(item: Any) -> Message:
    message: Any = {name: value for name, value in item.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value", None)
    role = message["role"].strip().lower()
    content = message.get("content", message.get("tool_calls") and "")
    message["role"] = {"human": "user", "gpt": "assistant"}.get(role, role)
    message["content"] = (
        content if isinstance(content, str) else "".join(x["text"] for x in content)
    )
    return message
