import json

import pytest
import yaml

from tests.support.servers import EXAMPLES

REWARD = """
import time, zlib
from helpers import scale

def score(response_ids):
    time.sleep(0.02)
    return scale.unit(zlib.crc32(bytes(response_ids)))
"""


@pytest.fixture
def cluster_file(tmp_path):
    """An example with some of its top keys replaced."""

    def write(example, **changes):
        tree = yaml.safe_load((EXAMPLES / f"clusters/{example}.yaml").read_text()) | changes
        (file := tmp_path / f"{example}-cluster.yaml").write_text(json.dumps(tree))
        return file

    return write


@pytest.fixture
def own_files(tmp_path, tasks_file, command):
    """A user's folder, which is the current one: a config that names a reward and some data."""
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/__init__.py").write_text("")
    (tmp_path / "helpers/scale.py").write_text("def unit(x): return x / 2**32")
    (tmp_path / "reward.py").write_text(REWARD)
    rollout = {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 8}
    config = {"data": "tasks.jsonl", "reward": "reward.py:score", "rollout": rollout}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config | {"train": {"save_every": 0}}))
