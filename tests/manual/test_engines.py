"""The manual's vLLM and SGLang examples, with `tests/support/engine.py` in place of both."""

import os
import shlex
import socket
import sys

import pytest

import burnish
from burnish.workers import local_launcher
from tests.manual.exceptions import separate_examples
from tests.manual.pages import MODEL, ROOT, Example
from tests.support.engine import Engine
from tests.support.servers import serving
from tests.support.workers import eventually

pytestmark = pytest.mark.docs

VLLM = f"""#!/bin/sh
[ "$1" = serve ] && shift || exit 2
[ "$1" = --model ] || set -- --model "$@"
exec {shlex.quote(sys.executable)} -m tests.support.engine "$@"
"""
SGLANG = "import runpy\nrunpy.run_module('tests.support.engine', run_name='__main__')\n"


@pytest.fixture(autouse=True)
def _install_engines(reader, tmp_path, monkeypatch):
    """Put the mock on the path as `vllm` and as `sglang.launch_server`."""
    folder = tmp_path / "engines"
    (folder / "sglang").mkdir(parents=True)
    (folder / "sglang/launch_server.py").write_text(SGLANG)
    (folder / "vllm").write_text(VLLM)
    (folder / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT}", prepend=os.pathsep)
    # A forked worker would have the paths that the fork server started with.
    paths, fork = {x: os.environ[x] for x in ("PATH", "PYTHONPATH")}, local_launcher.ChildProcess
    monkeypatch.setattr(local_launcher, "ChildProcess", lambda main, own: fork(main, paths | own))


def name_engine(example):
    return "sglang" if "sglang" in example.code else "vllm"


def assert_on_policy(folder):
    assert burnish.Run(folder).metrics[-1]["mismatch/prob_error"] < 1.001


@pytest.mark.parametrize("example", separate_examples("engine"), ids=name_engine)
def test_burnish_starts_the_servers(example, reader, tmp_path):
    reader.run(example)
    (log,) = tmp_path.glob("runs/*/logs/engine-0.log")
    assert "started with" in log.read_text()
    assert_on_policy(log.parents[1])


@pytest.mark.xdist_group("ports")
@pytest.mark.parametrize("server", separate_examples("engine server"), ids=name_engine)
def test_burnish_attaches_to_a_server(server, reader, tmp_path, stack):
    """The command starts the first of the two servers. A thread is a quicker way to the second."""
    kind, (attach,) = name_engine(server), separate_examples("attached engine")
    line = f"{server.code.replace('MODEL', MODEL)} --host 127.0.0.5 --port 8000"
    stack.enter_context(serving(tmp_path, "bash", "-c", line))
    stack.callback(Engine(kind, MODEL, "127.0.0.6", 8000).stop)
    assert eventually(lambda: is_listening("127.0.0.5"), 120), (tmp_path / "bash.log").read_text()
    reader.run(Example("sh", f"{attach.code} rollout.engine={kind}"))
    assert_on_policy("shared/attached")


def is_listening(host):
    with socket.socket() as probe:
        return probe.connect_ex((host, 8000)) == 0
