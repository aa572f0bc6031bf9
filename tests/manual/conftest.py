import os
import shutil
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest

import burnish
from tests.manual import stand_ins
from tests.manual.reader import Reader
from tests.support.servers import require_loopback_only


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    """The folder of a reader who has run the quick start, and has the files that pages name."""
    require_loopback_only()
    folder = tmp_path_factory.mktemp("workspace")
    stand_ins.write_models(folder)
    stand_ins.write_files(folder)
    with chdir(folder):
        burnish.train("quickstart", grading={"workers": 0})
    return folder


@pytest.fixture
def stack():
    """Stops a test's servers when it ends."""
    with ExitStack() as servers:
        yield servers


@pytest.fixture
def reader(workspace, tmp_path, command, forked, monkeypatch, stack):
    """A `Reader` whose current folder is a copy of the workspace."""
    shutil.copytree(workspace, tmp_path, dirs_exist_ok=True)
    for name, value in stand_ins.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return Reader(command, monkeypatch, stack)
