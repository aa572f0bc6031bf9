"""A model's tensors as they lie in its files, unread."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file


def open_tensors(name: str, revision: str | None) -> dict[str, Any]:
    """Safetensors slices, from a folder or the hub."""

    def fetch(file: str, needed: bool = True) -> Any:
        return cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=needed
        )

    files = [SAFE_WEIGHTS_NAME]
    if not fetch(SAFE_WEIGHTS_NAME, False) and (index := fetch(SAFE_WEIGHTS_INDEX_NAME, False)):
        files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    opened = [safe_open(fetch(file), "pt") for file in files]
    return {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118


def layer_of(name: str) -> int | None:
    """In files and in memory alike, the first number in a weight's name is its layer's."""
    found = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(found[1]) if found else None
