"""The training and held-out tasks that a config names."""

import hashlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from burnish.config.load import SOURCE_KEYS
from burnish.config.schema import DataConfig
from burnish.data.columns import Shape
from burnish.data.sources import Source, digest_of, source_configs
from burnish.errors import UserError
from burnish.types import Prompt, Task

log = logging.getLogger(__name__)

_MOST_CUT = 256


class Splits(NamedTuple):
    train: list[Source]
    val: list[Source]


def load_splits(
    config: DataConfig, needs_prompts: bool = True, shape: type[Shape] = Shape
) -> Splits:
    """An environment may write the prompts itself."""
    if config.train is None:
        raise UserError("There is no data. Give a file of tasks, as in data=train.jsonl.")
    train, val = (load_sources(config, key, needs_prompts, shape) for key in SOURCE_KEYS)
    if not val:
        return _cut(train, config.val_fraction)
    if seen := overlap(train, val):
        count = sum(map(len, val))
        log.warning(
            "%d of the %d held-out prompts are also trained on, such as %s.",
            len(seen),
            count,
            seen[0].origin,
        )
    return Splits(train, val)


def load_sources(
    config: DataConfig, key: str, needs_prompts: bool, shape: type[Shape] = Shape
) -> list[Source]:
    sources = [Source(x, key, needs_prompts, shape=shape) for x in source_configs(config, key)]
    for source in sources:
        log.info("%s: %d tasks, %s.", source.name, len(source), source.shape.describe())
        if needs_prompts and len(source) > 2 and source.digests.min() == source.digests.max():
            log.warning("All prompts of %s are the same. See `data.prompt_key`.", source.name)
    return sources


def fingerprint(sources: Sequence[Source]) -> str:
    """Of what the rows hold, whatever files they came from."""
    digest = hashlib.sha256()
    for source in sources:
        for text in source.contents():
            digest.update(text)
    return digest.hexdigest()


def _cut(sources: list[Source], fraction: float) -> Splits:
    """By the prompts' hashes, so repeats of a prompt stay together and no seed moves the cut."""
    ordered = (np.sort(source.digests) for source in sources)
    distinct = (digests[np.r_[True, digests[1:] != digests[:-1]]] for digests in ordered)
    held = np.concatenate([x[: min(int(len(x) * fraction), _MOST_CUT)] for x in distinct])
    splits = Splits([], [])
    for source in sources:
        is_held = source.digests <= held.max(initial=0)
        is_held[is_held] = np.isin(source.digests[is_held], held)
        if is_held.all():
            raise UserError(f"Every prompt of {source.name} would be held out. Give a `data.val`.")
        splits.train.append(source.where(~is_held))
        if is_held.any():
            splits.val.append(source.where(is_held))
    if splits.val:
        count = sum(map(len, splits.val))
        log.info("There is no `data.val`, so %d of the tasks are held out.", count)
    elif fraction:
        log.warning("There is no `data.val`, and too few tasks to hold any out: no evaluation.")
    return splits


def overlap(train: list[Source], val: list[Source]) -> list[Task]:
    """The tasks of `val` whose prompts are in `train`."""
    trained = np.sort(np.concatenate([source.digests for source in train]))
    tasks = [task for source in val for task in source]
    forms = [list(map(digest_of, (*_forms(task.prompt), task.columns))) for task in tasks]
    digests = np.array(forms, np.uint64)
    found = trained[np.searchsorted(trained, digests).clip(max=len(trained) - 1)] == digests
    return [tasks[place] for place in np.flatnonzero(found.any(axis=1))]


def _forms(prompt: Prompt) -> tuple[Prompt, Prompt]:
    """Text and a lone user message are the same prompt."""
    if isinstance(prompt, str):
        return prompt, [{"role": "user", "content": prompt}]
    return prompt, prompt[0]["content"] if len(prompt) == 1 else prompt
