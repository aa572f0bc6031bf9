"""The training and held-out tasks that a config names."""

import hashlib
import json
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from burnish.config.schema import DataConfig
from burnish.data.arithmetic import arithmetic_rows
from burnish.data.columns import make_tasks
from burnish.data.files import read_rows
from burnish.errors import UserError, did_you_mean
from burnish.types import Task

log = logging.getLogger(__name__)

_BUILTIN = {
    "builtin:arithmetic-train": partial(arithmetic_rows, "train"),
    "builtin:arithmetic-test": partial(arithmetic_rows, "test"),
}
_MOST_CUT = 256


class Splits(NamedTuple):
    train: list[Task]
    val: list[Task]


def load_splits(config: DataConfig) -> Splits:
    if config.train is None:
        raise UserError("There is no data. Give a file of tasks, as in data=train.jsonl.")
    train = _load(config.train, "data.train", config)
    if config.val is None:
        return _cut(train, config.val_fraction)
    val = _load(config.val, "data.val", config)
    trained = {_prompt_digest(task) for task in train}
    if overlap := [task for task in val if _prompt_digest(task) in trained]:
        log.warning(
            "%d of the %d held-out prompts are also trained on, such as %s.",
            len(overlap),
            len(val),
            overlap[0].origin,
        )
    return Splits(train, val)


def fingerprint(tasks: Sequence[Task]) -> str:
    """Of what the rows hold, whatever file they came from."""
    digest = hashlib.sha256()
    for task in tasks:
        digest.update(json.dumps(task.columns, sort_keys=True, default=str).encode())
    return digest.hexdigest()


def _load(source: str, key: str, config: DataConfig) -> list[Task]:
    if source in _BUILTIN:
        return make_tasks(_BUILTIN[source](), config, source)
    if source.startswith("builtin:"):
        raise UserError(f"`{key}`: there is no `{source}`. {did_you_mean(source, _BUILTIN)}")
    return make_tasks(read_rows(Path(source).expanduser(), key), config, source)


def _cut(tasks: list[Task], fraction: float) -> Splits:
    """By the prompts' hashes, so repeats of a prompt stay together and no seed moves the cut."""
    digests = [_prompt_digest(task) for task in tasks]
    distinct = sorted(set(digests))
    held = set(distinct[: min(int(len(distinct) * fraction), _MOST_CUT)])
    splits = Splits([], [])
    for task, digest in zip(tasks, digests, strict=True):
        (splits.val if digest in held else splits.train).append(task)
    if held:
        log.info("There is no `data.val`, so %d of the tasks are held out.", len(splits.val))
    elif fraction:
        log.warning("There is no `data.val`, and too few tasks to hold any out: no evaluation.")
    return splits


def _prompt_digest(task: Task) -> bytes:
    return hashlib.sha256(json.dumps(task.prompt, sort_keys=True, default=str).encode()).digest()
