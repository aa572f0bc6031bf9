import gc
import itertools
import os
import sys
from functools import cache

import pytest
import torch

# Before anything imports Triton, as `transformers` does.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

import transformers
from hypothesis import settings

import burnish
from burnish.tools.cli.main import main
from tests.support import parts, tiny

pytest_plugins = [
    "tests.support.hub",
    "tests.support.s3",
    "tests.support.selection",
    "tests.support.workers",
    "tests.support.megatron",
    "tests.support.kubernetes",
]
pytest.register_assert_rewrite("tests.support.gradient")

THREADS = torch.get_num_threads()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
transformers.utils.logging.disable_progress_bar()


def pytest_collection_finish():
    """Keep the garbage collector from walking through torch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _one_thread(request):
    """On tiny models more threads only wait for each other, and on a busy machine for long."""
    torch.set_num_threads(THREADS if request.node.get_closest_marker("hub") else 1)


@pytest.fixture(autouse=True, scope="session")
def _no_fsync():
    """A tiny run flushes dozens of files to the disk, which matters only after a power cut.

    Child processes still flush.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny model. It is shared between tests, so do not change it."""

    @cache
    def folder(family="llama", **changes):
        return tiny.save_model(tmp_path_factory.mktemp(family), family, **changes)

    return folder


@pytest.fixture
def tasks_file(tmp_path):
    """Ten prompts of different lengths, some of which start alike."""
    rows = [{"question": f"what is {n}+{n**3}?" + " now" * (n % 3), "answer": n} for n in range(10)]
    return parts.write_jsonl(tmp_path / "tasks.jsonl", rows)


@pytest.fixture
def command(monkeypatch, capfd, tmp_path):
    """Runs `burnish` here, and gives its exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["burnish", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capfd.readouterr()

    return call


@pytest.fixture
def small_run(tiny_model, tasks_file, tmp_path):
    """The dotted settings of a run that takes a moment."""
    return {
        "model": os.fspath(tiny_model()),
        "data": os.fspath(tasks_file),
        "reward": "tests.support.parts:hash_reward",
        "grading.workers": 0,  # each would import this package, and so torch
        "rollout.prompts_per_step": 3,
        "rollout.samples_per_prompt": 4,
        "rollout.max_new_tokens": 12,
        "train.steps": 2,
        "train.lr": 1e-3,
        "run.device": "cpu",
        "run.dir": os.fspath(tmp_path / "run"),
    }


@pytest.fixture
def train(small_run):
    """`burnish.train` on the small run, with sections or dotted keys laid over it."""

    def call(dotted=None, **sections):
        changes = (dotted or {}) | sections
        return burnish.train(**{k: v for k, v in small_run.items() if k not in changes} | changes)

    return call


@pytest.fixture
def both(train, tmp_path):
    """The same run in one process and on ranks."""
    folders = itertools.count()

    def call(parallel, dotted=None, **sections):
        return [
            train({**(dotted or {}), "run.dir": tmp_path / str(next(folders))}, **sections, **more)
            for more in ({}, {"parallel": parallel})
        ]

    return call
