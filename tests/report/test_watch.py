"""`burnish report --watch`, as a real process beside a run that is training."""

import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import child
from tests.support.browser import texts
from tests.support.listeners import listening_addresses

pytestmark = pytest.mark.browser


@pytest.fixture
def watch():
    """Starts the command on a run, and gives its process and URL. Ctrl-C must end it cleanly."""
    started = []

    def call(folder, start_run=None):
        arguments = [sys.executable, "-m", "burnish", "report", folder, "--watch"]
        started.append(process := subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True))
        if start_run:
            assert "Waiting" in process.stdout.readline()
            start_run()
        return process, re.search(r"http://\S+", process.stdout.readline())[0]

    yield call
    for process in started:
        with process:
            process.send_signal(signal.SIGINT)
        assert process.returncode == 0


def test_the_page_follows_a_live_run_and_keeps_the_place(train, watch, page, tmp_path):
    reached, proceed = threading.Event(), threading.Event()

    def pause(step):
        if step == 4:
            reached.set()
            proceed.wait(120)

    def place():
        return (
            [page.input_value(x) for x in ("#step", "#filter", "#search")],
            texts(page, '[aria-pressed="true"]'),
            round(page.locator("#responses").bounding_box()["y"]),
            page.evaluate("getSelection().toString()"),
            page.evaluate("chartsByMetric.get('entropy').plot.scales.x.max"),
        )

    with ThreadPoolExecutor(1) as thread:
        settings = {"train.steps": 6, "rollout.max_new_tokens": 40}
        training = thread.submit(train, settings, callbacks=pause)
        try:
            assert reached.wait(120)
            process, url = watch(folder := tmp_path / "run")
            page.goto(url)
            page.locator(".running", has_text="step 3 of 6").wait_for()
            box = page.locator('[data-metric="entropy"] .u-over').bounding_box()
            page.mouse.move(box["x"] + 20, box["y"] + 20)
            page.mouse.down()
            page.mouse.move(box["x"] + box["width"] * 0.8, box["y"] + 20, steps=3)
            page.mouse.up()
            page.select_option("#step", "2")
            page.fill("#search", "what")
            page.click("#groups button >> nth=1")
            page.click("text=Best and worst")
            page.locator("#group .prompt").select_text()
            page.evaluate("document.getElementById('responses').scrollIntoView()")
            before = place()
        finally:
            proceed.set()
        training.result()
    page.locator(".finished", has_text="step 6 of 6").wait_for()
    assert page.text_content("#count") == "3 of 18 groups"
    assert place() == before
    assert "what is" in before[3]
    assert before[4] < 3

    # The run grows so long that the report no longer holds step 2.
    for step in range(7, 201):
        shutil.copy(
            folder / "rollouts/step-000001.parquet", folder / f"rollouts/step-{step:06d}.parquet"
        )
    (folder / "metrics.jsonl").touch()
    page.locator("#coverage", has_text="52 of 200 steps").wait_for()
    assert place() == before

    process.send_signal(signal.SIGINT)
    process.wait()
    page.locator("#freshness", has_text="Not updating").wait_for()


def test_the_page_waits_for_a_run_and_sees_it_killed_and_then_crash(
    small_run, watch, page, tmp_path
):
    (tmp_path / "hook.py").write_text(
        "import os, time\n"
        "def wait(run_dir):\n"
        "    while not os.path.exists(run_dir / 'crash'): time.sleep(0.05)\n"
        "    raise ValueError('the judge is down')\n"
    )
    settings, started = small_run | {"callbacks": f"{tmp_path}/hook.py:wait"}, []

    def start():
        started.append(child.start(settings, tmp_path / "log"))

    try:
        page.goto(watch(tmp_path / "run", start)[1])
        page.locator(".run.running").wait_for()
        started[0].kill()
        page.locator(".killed .ending", has_text="without recording why").wait_for()
        assert texts(page, ".status") == ["killed"]
        start()
        page.locator(".run.running").wait_for()
        (tmp_path / "run/crash").touch()
        page.locator(".failed .ending", has_text="the judge is down").wait_for()
    finally:
        for process in started:
            process.kill()
            process.join()


def test_the_server_answers_only_for_its_page_and_data(copy_run, watch, command):
    process, url = watch(folder := copy_run())
    port = httpx.URL(url).port
    assert listening_addresses(process.pid) == {("127.0.0.1", port)}
    with httpx.Client(base_url=url, trust_env=False) as client:
        data = client.get("data.json")
        assert data.json()["runs"][0]["step"] == 4
        unchanged = client.get("data.json", headers={"If-None-Match": data.headers["ETag"]})
        assert unchanged.status_code == 304
        assert client.get("", headers={"Host": f"localhost:{port}"}).status_code == 200
        assert client.get("data.json", headers={"Host": "rebound.invalid"}).status_code == 400
        for path in ("../", "../data.json", "run.json", "%2e%2e/copy/run.json"):
            assert client.get(path).status_code == 404
        (folder / "run.json").write_text("{")
        assert "run.json is damaged" in client.get("data.json").text
    status, _, error = command("report", copy_run("other"), "--watch", "--port", port)
    assert (status, "Give another --port" in error) == (2, True)
