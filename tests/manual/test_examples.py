"""Every code block of the manual runs, in page order, unless `NOT_RUN` gives a reason."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir
from functools import cache
from pathlib import Path

import pytest
from typer.main import get_command

import burnish
from burnish.config.load import load_config
from burnish.tools.cli.main import app, parse_config
from burnish.tools.cluster.file import load_cluster
from burnish.tools.cluster.job import make_job
from burnish.tools.doctor import checks
from tests.envs.support import serving_app
from tests.manual import stand_ins
from tests.manual.pages import MODEL, PAGES, ROOT, Example, examples, page_name, read
from tests.manual.reader import Reader
from tests.support import published
from tests.support.servers import require_loopback_only

pytestmark = pytest.mark.docs

NOT_RUN = {
    "It installs software.": r"^(pip install|pipx run|sudo apt-get) ",
    "It runs the tests, or installs into the checkout.": r"^(make (?!bench)|\.venv/bin/pytest )",
    "It is a benchmark.": r"^(make bench|(\w+=\w+ )?python -m benchmarks\.)",
    "It needs Docker, and to run an image a GPU.": r"^docker ",
    "It needs a cluster.": r"^(burnish cluster [a-z]|kubectl |ssh )|^burnish .*placement\.ray=",
    "It needs a real vLLM or SGLang.": r"rollout\.engine=(vllm|sglang)|vllm serve |-m sglang\.",
    "It needs Megatron, and so Python 3.12.": r"backend(=|: )megatron",
    "It needs an outside service.": r"s3://|https://tools\.example\.com",
    "It is a command's synopsis.": r"^burnish .*(\[key=value \.\.\.\]|\[options\]|\[\.\.\.\])",
    "It quotes the source.": r"^# algorithms/",
    "It is a diagram.": r"---->",
}
"""Each reason why an example cannot run here, with a pattern for those examples."""

EARLIER_COMMANDS = {
    "guides/offline": "train sft data=pairs.jsonl algorithm=reward_model run.dir=runs/preferences",
    "guides/report": "train quickstart algorithm=dapo run.dir=runs/dapo",
}
"""The runs that a page assumes, besides that of the quick start."""

_LOCAL_PORT = re.compile(r"(localhost:|--port )80\d\d|burnish serve ")


def find_reason(example):
    return next((why for why, x in NOT_RUN.items() if re.search(x, example.code)), None)


def list_pages():
    """Pages whose examples listen on a fixed port share one worker."""
    for name in map(page_name, PAGES):
        if codes := [x.code for x in examples(read(name)) if not find_reason(x)]:
            has_port = any(map(_LOCAL_PORT.search, codes))
            yield pytest.param(name, marks=[pytest.mark.xdist_group("ports")] * has_port)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The folder of a reader who has run the quick start, and has the files that pages name."""
    require_loopback_only()
    folder = tmp_path_factory.mktemp("workspace")
    stand_ins.write_models(folder)
    stand_ins.write_files(folder)
    with chdir(folder):
        burnish.train("quickstart", grading={"workers": 0})
    return folder


@cache
def _check_packages_once(check=checks.check_packages):
    """`burnish doctor` imports every package in a new process, with the same result each time."""
    return list(check())


def prepare_page(page, stack):
    """Start any service or make any model that only this page needs.

    A page that runs the quick start itself begins without its folder.
    """
    if page == "guides/judge":
        stack.enter_context(serving_app(stand_ins.make_judge(), 8000))
    elif page == "guides/ecosystem":
        from tests.envs.openenv_servers import walk_app

        stack.enter_context(serving_app(walk_app(), 8000))
    elif page == "concepts/codecs":  # Its example names a layer of the real model.
        stand_ins.save_guessing_model(MODEL, layers=17)
    elif page == "guides/lora":  # On other pages, a folder `openai` would hide that owner's data.
        quantized, _ = published.save_gpt_oss(Path("openai"))
        quantized.rename("openai/gpt-oss-20b")
    if re.search(r"^burnish train quickstart *(#|$)", read(page), re.MULTILINE):
        shutil.rmtree("runs/quickstart")


@pytest.mark.parametrize("page", list(list_pages()))
@pytest.mark.usefixtures("forked", "stand_in_hub")
def test_a_page_runs(page, workspace, tmp_path, command, monkeypatch, capfd):
    shutil.copytree(workspace, tmp_path, dirs_exist_ok=True)
    for name, value in stand_ins.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setattr(checks, "check_packages", _check_packages_once)

    text = read(page)
    earlier = [Example("sh", f"burnish {x}") for x in [EARLIER_COMMANDS.get(page)] if x]
    with ExitStack() as stack:
        prepare_page(page, stack)
        reader = Reader(text, command, monkeypatch, stack)
        for example in [*earlier, *examples(text)]:
            capfd.readouterr()
            try:
                if not find_reason(example):
                    reader.run(example)
            except Exception as error:
                error.add_note(f"The example was:\n{example.code}")
                raise
    for stamp in tmp_path.glob("**/run.json"):
        for step in burnish.Run(stamp.parent).metrics[1:]:
            has_reward = not math.isnan(step.get("reward/mean", math.nan))
            assert not (has_reward and step["reward/failed"]), stamp
            assert not step.get("skipped_updates"), stamp


def test_each_reason_applies_to_an_example():
    assert {find_reason(example) for example in examples()} == {None, *NOT_RUN}


@pytest.mark.parametrize(
    "example", [x for x in examples() if find_reason(x)], ids=lambda x: x.code.split("\n")[0][:60]
)
def test_an_example_that_is_not_run_parses(example, tmp_path, monkeypatch):
    """`tests/test_docs.py` checks the quotes, the synopses, and any extras, targets and flags."""
    language, code = example
    if language == "yaml":
        for variable in re.findall(r"\$\{(\w+)\}", code):
            monkeypatch.setenv(variable, "value")
        (tmp_path / "a.yaml").write_text(code)
        assert load_config(str(tmp_path / "a.yaml")) != load_config(None, {"run.dir": "runs/a"})
    elif language == "sh" and "synopsis" not in find_reason(example):
        assert subprocess.run(["bash", "-n"], input=code, text=True).returncode == 0
        for line in re.findall(r"^ *burnish (.*)", code, re.MULTILINE):
            check_command(shlex.split(line, comments=True))


def check_command(words):
    """Parse a command with the real parser, and load its config and any cluster file."""
    command = get_command(app)
    while hasattr(command, "commands"):
        name, *words = words
        command = command.commands[name]
    given = command.make_context(name, words).params
    arguments = [*(given.get("arguments") or [])]
    if name == "train":
        assert parse_config(arguments).model.name
    else:
        cluster = load_cluster(ROOT / given["file"])
        assert not arguments or make_job(cluster, parse_config(arguments)).files
