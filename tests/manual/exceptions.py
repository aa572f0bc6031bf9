"""The examples that do not run with the rest of their page."""

import re

from tests.manual.pages import examples

RUN_SEPARATELY = {
    "benchmark": r"^(make bench|(\w+=\w+ )?python -m benchmarks\.)",
    "engine": r"rollout\.engine=(vllm|sglang)(?!.*engine\.urls)",
    "attached engine": r"rollout\.engine=.*engine\.urls",
    "engine server": r"vllm serve |-m sglang\.",
    "megatron": r"backend(=|: )megatron",
    "s3": r"s3://",
    "ray": r"^burnish .*placement\.ray=",
    "kubernetes": r"^(burnish cluster (up|down)|kubectl) ",
    "pip": r"^pip install ",
}
"""Groups of examples that have tests of their own, in this folder or in `test_packaging.py`.

Some benchmarks are only parsed: see `SCALED_DOWN` in `test_benchmarks.py`.
"""

NOT_RUN = {
    "It installs software outside a virtual environment.": r"^(pipx run|sudo apt-get) ",
    "It runs the tests, or installs into the checkout.": r"^(make (?!bench)|\.venv/bin/pytest )",
    "It needs Docker, and to run an image a GPU.": r"^docker ",
    "It needs Kubernetes nodes with 32 GPUs.": r"^burnish cluster submit ",
    "It needs another machine.": r"^ssh ",
    "It is a command's synopsis.": r"^burnish .*(\[key=value \.\.\.\]|\[options\]|\[\.\.\.\])",
    "It quotes the source.": r"^# algorithms/",
    "It is a diagram.": r"---->",
}
"""Each reason why an example cannot run here, with a pattern for those examples."""


def find_exception(example):
    """Return the example's key in `RUN_SEPARATELY` or `NOT_RUN`, if it has one."""
    patterns = RUN_SEPARATELY | NOT_RUN
    return next((key for key, x in patterns.items() if re.search(x, example.code)), None)


def runs_with_its_page(example):
    return not find_exception(example)


def separate_examples(group):
    """Return the examples of one group in `RUN_SEPARATELY`, in the manual's order."""
    return [example for example in examples() if find_exception(example) == group]
