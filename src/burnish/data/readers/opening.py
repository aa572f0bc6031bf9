"""From what `data.train` or `data.val` names, to its rows."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from burnish.config.syntax import parse_yaml
from burnish.data.readers.arithmetic import arithmetic_rows, worked_rows
from burnish.data.readers.arrow_rows import BATCH_ROWS, read_batches
from burnish.data.readers.files import format_of, read_files
from burnish.data.readers.rows import Hints, Part, Row
from burnish.errors import UserError, did_you_mean, first_line
from burnish.plugins.extras import import_extra
from burnish.redaction import public_name

_BUILTIN: dict[str, Callable[[], Iterable[Row]]] = {
    "builtin:arithmetic-train": partial(arithmetic_rows, "train"),
    "builtin:arithmetic-test": partial(arithmetic_rows, "test"),
    "builtin:arithmetic-worked": worked_rows,
    "builtin:seeds": lambda: ({"seed": seed} for seed in range(2000)),
}
_DATASET_ID = re.compile(r"(\w[\w.-]*)/[\w-]+(\.[\d-][\w-]*)*(\?\w+=.*)?")


def read_parts(location: str, key: str, hints: Hints) -> Iterator[Part]:
    """`key` is the setting that holds `location`."""
    dataset = _DATASET_ID.fullmatch(location)
    if location in _BUILTIN:
        yield Part(f"{location}, task", enumerate(_BUILTIN[location](), start=1))
    elif location.startswith("builtin:"):
        raise UserError(f"`{key}`: there is no `{location}`. {did_you_mean(location, _BUILTIN)}")
    elif location.startswith("gym:"):
        yield _gym(location, key)
    elif re.match(r"hf:(?!//)", location) or (
        dataset and not format_of(location) and not Path(dataset[1]).exists()
    ):
        yield _dataset(location, key)
    else:
        yield from read_files(location, key, hints)


def _name_and_options(location: str, prefix: str) -> tuple[str, dict[str, str]]:
    name, _, query = location.removeprefix(prefix).partition("?")
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    return name, {option: value for option, _, value in pairs}


def _gym(location: str, key: str) -> Part:
    gym = import_extra("reasoning_gym", "reasoning-gym", f"`{key}`: {location}")
    name, texts = _name_and_options(location, "gym:")
    if name not in gym.factory.DATASETS:
        hint = did_you_mean(name, gym.factory.DATASETS)
        raise UserError(f"`{key}`: reasoning-gym has no task `{name}`. {hint}")
    options = {option: parse_yaml(text, f"`{key}`") for option, text in texts.items()}
    # Task n comes from the seed plus n, so nearby seeds would give the same tasks.
    usual = {"size": 1000, "seed": 0} if key != "data.val" else {"size": 100, "seed": 10**9}
    try:
        rows = list(gym.create_dataset(name, **usual | options))
    except Exception as error:
        raise UserError(f"`{key}`: cannot make {location}: {first_line(error)}") from None
    return Part(f"{public_name(location)}, task", enumerate(rows, start=1))


def _dataset(location: str, key: str) -> Part:
    datasets = import_extra("datasets", "datasets", f"`{key}`: the dataset id {location}")
    name, options = _name_and_options(location, "hf:")
    if unknown := options.keys() - {"subset", "split", "revision"}:
        hint = did_you_mean(min(unknown), ("subset", "split", "revision"))
        raise UserError(f"`{key}`: a dataset has no option `{min(unknown)}`. {hint}")
    try:
        found: Any = datasets.load_dataset(
            name,
            options.get("subset"),
            split=options.get("split"),
            revision=options.get("revision"),
        )
    except Exception as error:  # the hub, the network and each format have their own
        raise UserError(
            f"`{key}`: {name} is not a file, and does not load as a Hugging Face dataset: "
            f"{' '.join(str(error).split())[:300]} Name a part as '{name}?subset=NAME&split=NAME'."
        ) from None
    if isinstance(found, dict):
        usual = ("validation", "test") if key == "data.val" else ("train",)
        split = next((split for split in usual if split in found), None)
        if split is None:
            raise UserError(
                f"`{key}`: {name} has the splits {', '.join(found)}. Name one, as in "
                f"'{name}?split={next(iter(found))}'."
            )
        found = found[split]
    tables = found.with_format("arrow").iter(BATCH_ROWS)
    batches = (batch for table in tables for batch in table.to_batches())
    return Part(f"{public_name(location)}, row", read_batches(batches, location))
