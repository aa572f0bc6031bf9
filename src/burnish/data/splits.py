"""Loading the training and held-out sets, and keeping held-out prompts out of training."""

import hashlib
import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from burnish.config.load import SOURCE_KEYS
from burnish.config.schema import DataConfig
from burnish.data.row_formats import RowFormat, RowMigration
from burnish.data.sources import DataSource, source_configs
from burnish.errors import UserError

log = logging.getLogger(__name__)

SPLIT_VERSION = 4
"""The version of the rules for reading rows and splitting off held-out tasks. A run records it, so
that it resumes with the same split: see `runs.migrations.row_migration`."""

_MAX_HELD_OUT_PER_SOURCE = 256


class Splits(NamedTuple):
    """A run's training and held-out data sources."""

    train: list[DataSource]
    val: list[DataSource]


def load_splits(
    config: DataConfig,
    needs_prompts: bool = True,
    row_format: type[RowFormat] = RowFormat,
    *,
    env_columns: Collection[str] | None = None,
    migration: RowMigration | None = None,
) -> Splits:
    """Load a run's tasks, and remove the held-out prompts from its training data.

    If an evaluation task's prompt remains in the training data, its `Task.trained_on` is set.
    `DataSource` describes the arguments.
    """
    train, val = read_splits(config, needs_prompts, row_format, env_columns, migration)
    if not migration or migration.removes_overlap:
        repeated = _find_same_set(train, val) if config.val else []
        train = _remove_overlap(train, [x for x in val if x not in repeated], repeated)
    return Splits(train, _mark_overlap(val, train))


def read_splits(
    config: DataConfig,
    needs_prompts: bool = True,
    row_format: type[RowFormat] = RowFormat,
    env_columns: Collection[str] | None = None,
    migration: RowMigration | None = None,
) -> Splits:
    """Read the sources, splitting off held-out tasks if none are given. The sets may overlap."""
    if config.train is None:
        raise UserError("There is no data. Give a file of tasks, as in data=train.jsonl.")
    train, val = (
        load_sources(config, key, needs_prompts, row_format, env_columns, migration)
        for key in SOURCE_KEYS
    )
    return Splits(train, val) if val else _hold_out(train, config.val_fraction)


def load_sources(
    config: DataConfig,
    key: str,
    needs_prompts: bool,
    row_format: type[RowFormat] = RowFormat,
    env_columns: Collection[str] | None = None,
    migration: RowMigration | None = None,
) -> list[DataSource]:
    """Load the sources that `key` (`data.train` or `data.val`) names, and log what each holds."""
    has_system = bool(config.system_prompt)
    sources = [
        DataSource(entry, key, needs_prompts, (), row_format, env_columns, migration, has_system)
        for entry in source_configs(config, key)
    ]
    for source in sources:
        log.info("%s: %d tasks, %s.", source.name, len(source), source.row_format.describe())
        if needs_prompts and len(source) > 2 and source.digests.min() == source.digests.max():
            log.warning("All prompts of %s are the same. See `data.prompt_key`.", source.name)
        _warn_about_columns(source)
    return sources


def _warn_about_columns(source: DataSource) -> None:
    """Warn about columns that the model may need but does not see.

    Also warn about names in `data.hidden_columns` that match no column.
    """
    left_out = source.row_format.builder.left_out
    for reason in dict.fromkeys(left_out.values()):
        names = " and ".join(f"`{column[0]}`" for column in left_out if left_out[column] == reason)
        log.warning("%s: the model does not see %s, because %s.", source.name, names, reason)
    for name in source.config.hidden_columns or ():
        if not source.row_format.columns.find_all(name):
            log.warning("`data.hidden_columns`: %s has no column `%s`.", source.name, name)


def fingerprint(sources: Sequence[DataSource]) -> str:
    """Return a SHA-256 of the rows' contents, which does not depend on their files or paths."""
    digest = hashlib.sha256()
    for source in sources:
        for text in source.contents():
            digest.update(text)
    return digest.hexdigest()


def _hold_out(sources: list[DataSource], fraction: float) -> Splits:
    """Hold out `fraction` of each source's distinct prompts, up to `_MAX_HELD_OUT_PER_SOURCE`.

    The prompts with the lowest hashes are chosen. That keeps all copies of a prompt in the same
    split, and makes the split independent of the seed.
    """
    ordered = (np.sort(source.digests) for source in sources)
    distinct = (digests[np.r_[True, digests[1:] != digests[:-1]]] for digests in ordered)
    held = np.concatenate(
        [x[: min(int(len(x) * fraction), _MAX_HELD_OUT_PER_SOURCE)] for x in distinct]
    )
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


def _find_same_set(train: list[DataSource], val: list[DataSource]) -> list[DataSource]:
    """Return the sources that form one set given for both training and evaluation.

    Only the prompts are compared, not the paths or how the rows are divided into files. A training
    source is dropped if it has a prompt that no remaining evaluation source has, and vice versa,
    until both lists hold the same prompts.
    """
    while True:
        same_train = [source for source in train if source.held_out_mask(val).all()]
        same_val = [source for source in val if source.trained_on_mask(same_train).all()]
        if (same_train, same_val) == (train, val):
            return train + val
        train, val = same_train, same_val


def _remove_overlap(
    train: list[DataSource], val: list[DataSource], exempt: list[DataSource]
) -> list[DataSource]:
    """Return `train` without the prompts of `val`. Refuse if that removes over half of its tasks.

    The sources in `exempt` stay whole. A source that loses every row stays in the list, since a
    held-out source may take its reward from it.
    """
    overlaps = [source.held_out_mask([] if source in exempt else val) for source in train]
    removed, total = sum(int(overlap.sum()) for overlap in overlaps), sum(map(len, train))
    if 2 * removed > total:
        raise UserError(
            f"{removed} of the {total} training tasks have the same prompt as a held-out task, "
            f"which would leave only {total - removed} to train on. Give a `data.val` with other "
            "prompts, or remove those rows from `data.train`. To evaluate on the training data, "
            "give the same set for both."
        )
    kept = []
    for source, overlap in zip(train, overlaps, strict=True):
        if not overlap.any():
            kept.append(source)
            continue
        log.warning(
            "%s: %d of the %d training tasks have the same prompt as a held-out task, such as %s. "
            "They are left out of training.",
            source.name,
            overlap.sum(),
            len(source),
            source[int(overlap.argmax())].origin,
        )
        kept.append(source.where(~overlap))
    return kept


def _mark_overlap(val: list[DataSource], train: list[DataSource]) -> list[DataSource]:
    """Return `val` with `Task.trained_on` set on the tasks whose prompts are in `train`."""
    overlaps = [source.trained_on_mask(train) for source in val]
    if count := sum(int(overlap.sum()) for overlap in overlaps):
        log.warning(
            "%d of the %d evaluation tasks are also trained on, so their score is a training "
            "score. For a held-out score, start a run whose `data.val` has other prompts.",
            count,
            sum(map(len, val)),
        )
    return [source.marked_trained_on(x) for source, x in zip(val, overlaps, strict=True)]
