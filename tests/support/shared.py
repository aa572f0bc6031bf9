"""Public data that is read in place, beside the checkout. A test that lacks it is skipped."""

import gzip
import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "shared/data"
SKIP_REASON = "../shared/data is missing"


def path(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"{SKIP_REASON}, or lacks {name}")
    return FOLDER / name


def rows(name):
    content = path(name).read_bytes()
    lines = (gzip.decompress(content) if name.endswith(".gz") else content).splitlines()
    return [json.loads(line) for line in lines]
