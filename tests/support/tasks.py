"""Helpers that load tasks from a file the way a run does."""

from burnish.config.schema import DataConfig
from burnish.data.splits import load_splits


def splits(path, **settings):
    return load_splits(DataConfig(train=path, **settings))


def load(path, **settings):
    return [task for source in splits(path, val_fraction=0, **settings).train for task in source]


def pairs(path, **settings):
    return [(task.prompt, task.answer) for task in load(path, **settings)]
