"""Public data that is read in place, outside the checkout. A test that lacks it is skipped."""

import gzip
import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("BURNISH_TEST_DATA") or Path(__file__).parents[3] / "shared/data")
SKIP_REASON = "the folder of public data (BURNISH_TEST_DATA) is missing"


def path(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"{SKIP_REASON}, or lacks {name}")
    return FOLDER / name


def rows(name):
    content = path(name).read_bytes()
    lines = (gzip.decompress(content) if name.endswith(".gz") else content).splitlines()
    return [json.loads(line) for line in lines]
