"""Every code block of the manual runs, in page order, unless it is in `exceptions.py`."""

import math
import re
import shlex
import shutil
from functools import cache
from pathlib import Path

import pytest
from typer.main import get_command

import burnish
from burnish.tools.cli.main import app, parse_config
from burnish.tools.cluster.file import load_cluster
from burnish.tools.cluster.job import make_job
from burnish.tools.doctor import checks
from tests.envs.support import serving_app
from tests.manual import stand_ins
from tests.manual.exceptions import NOT_RUN, RUN_SEPARATELY, find_exception, runs_with_its_page
from tests.manual.pages import MODEL, PAGES, ROOT, Example, examples, page_name, read
from tests.manual.reader import expand_make
from tests.support import published, servers

pytestmark = pytest.mark.docs

EARLIER_COMMANDS = {
    "guides/offline": "train sft data=pairs.jsonl algorithm=reward_model run.dir=runs/preferences",
    "guides/report": "train quickstart algorithm=dapo run.dir=runs/dapo",
}
"""The runs that a page assumes, besides that of the quick start."""

_LOCAL_PORT = re.compile(r"(localhost:|--port )80\d\d|burnish serve ")


def list_pages():
    """Pages whose examples listen on a fixed port share one worker."""
    for name in map(page_name, PAGES):
        if codes := [x.code for x in examples(read(name)) if runs_with_its_page(x)]:
            has_port = any(map(_LOCAL_PORT.search, codes))
            yield pytest.param(name, marks=[pytest.mark.xdist_group("ports")] * has_port)


def list_commands_not_run():
    for example in examples():
        reason = find_exception(example)
        if example.language == "sh" and reason in NOT_RUN and "synopsis" not in reason:
            yield example.code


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

        stack.enter_context(serving_app(stand_ins.make_mcp_server(), 8001))
        stack.enter_context(serving_app(walk_app(), 8000))
    elif page == "concepts/codecs":  # Its example names a layer of the real model.
        stand_ins.save_guessing_model(MODEL, layers=17)
    elif page == "guides/lora":  # On other pages, a folder `openai` would hide that owner's data.
        quantized, _ = published.save_gpt_oss(Path("openai"))
        quantized.rename("openai/gpt-oss-20b")
    if re.search(r"^burnish train quickstart *(#|$)", read(page), re.MULTILINE):
        shutil.rmtree("runs/quickstart")


@pytest.mark.parametrize("page", list(list_pages()))
@pytest.mark.usefixtures("stand_in_hub")
def test_a_page_runs(page, reader, stack, tmp_path, monkeypatch, capfd):
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setattr(checks, "check_packages", _check_packages_once)

    reader.page_text = read(page)
    earlier = [Example("sh", f"burnish {x}") for x in [EARLIER_COMMANDS.get(page)] if x]
    prepare_page(page, stack)
    for example in filter(runs_with_its_page, [*earlier, *examples(reader.page_text)]):
        capfd.readouterr()
        try:
            reader.run(example)
        except Exception as error:
            error.add_note(f"The example was:\n{example.code}")
            raise
    for run_file in tmp_path.glob("**/run.json"):
        for step in burnish.Run(run_file.parent).metrics[1:]:
            has_reward = not math.isnan(step.get("reward/mean", math.nan))
            assert not (has_reward and step["reward/failed"]), run_file
            assert not step.get("skipped_updates"), run_file


def test_each_exception_applies_to_an_example():
    assert set(map(find_exception, examples())) == {None, *RUN_SEPARATELY, *NOT_RUN}


@pytest.mark.parametrize("line", list(list_commands_not_run()), ids=lambda line: line[:60])
def test_a_command_that_is_not_run_parses(line):
    """`tests/test_docs.py` checks the quotes, the synopses, and Docker's stages and arguments."""
    servers.run("bash", "-n", given=line)
    if line.startswith("make "):
        line = expand_make(line)
    for arguments in re.findall(r"^ *(?:\.venv/bin/)?burnish (.*)", line, re.MULTILINE):
        check_command(shlex.split(arguments, comments=True))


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
