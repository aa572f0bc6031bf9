import shutil

import pytest

from tests.support import parts
from tests.support.browser import chromium


@pytest.fixture(scope="session")
def _shared_run(tmp_path_factory):
    return tmp_path_factory.mktemp("shared") / "run"


@pytest.fixture
def copy_run(train, _shared_run, tmp_path):
    """Gives copies of one run, which is trained once: four steps, evaluated at 0, 2 and 4."""
    if not _shared_run.exists():
        rows = [{"question": f"how much is {n}?"} for n in range(3)]
        held_out = parts.write_jsonl(tmp_path / "val.jsonl", rows)
        settings = {"data.val": held_out, "train.steps": 4, "train.eval_every": 2}
        train(settings | {"rollout.max_new_tokens": 40, "run.dir": _shared_run})
    return lambda name="copy": shutil.copytree(_shared_run, tmp_path / name)


@pytest.fixture(scope="session")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A tab in which any script error fails the test."""
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def visit(page, command):
    """Writes and opens the report of some runs. It must log nothing and fetch nothing."""
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda x: x.url.endswith("/report.html") or problems.append(x.url))

    def call(*folders):
        assert command("report", *folders)[0] == 0
        page.goto((folders[0] / "report.html").as_uri())
        return page

    yield call
    assert problems == []
