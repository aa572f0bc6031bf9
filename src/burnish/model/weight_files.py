"""Lazy access to the tensors in a model's safetensors files."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file


def open_tensors(name: str, revision: str | None) -> dict[str, Any]:
    """Return a lazy safetensors slice for each tensor of a model in a folder or on the Hub."""

    def fetch(file: str, needed: bool = True) -> Any:
        return cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=needed
        )

    files = [SAFE_WEIGHTS_NAME]
    if not fetch(SAFE_WEIGHTS_NAME, False) and (index := fetch(SAFE_WEIGHTS_INDEX_NAME, False)):
        files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    opened = [safe_open(fetch(file), "pt") for file in files]
    return {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118


def get_layer_index(name: str) -> int | None:
    """Return the layer index in a weight's name, or None. It is the name's first number.

    This holds for names in checkpoints and for names in memory.
    """
    found = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(found[1]) if found else None
