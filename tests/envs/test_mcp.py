"""Real MCP servers as tools, over stdio and HTTP."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from burnish import UserError
from burnish.chat.tool_calls import ParsedCall
from burnish.config.load import load_config
from burnish.envs import mcp_tools
from burnish.envs.adapter import EnvAdapter, EnvSpec
from burnish.envs.tools import ServerLost
from tests.envs.support import call, observations, save_calling_model, saved_rollouts, serving_app
from tests.support.outcome import snapshot
from tests.support.parts import make_task

pytestmark = pytest.mark.agents

SCRIPT = str(Path(__file__).with_name("mcp_server.py"))
SECRET = "open-sesame-42"


@pytest.fixture
def stdio(tmp_path):
    """An entry of `env.tools`. Afterward, every process that it started must have ended."""
    with mcp_tools.closing_mcp_servers():
        yield {
            "mcp": [sys.executable, SCRIPT],
            "env": {"VAULT": SECRET, "PIDS": f"{tmp_path}/pids"},
        }
    assert not any(map(psutil.pid_exists, started(tmp_path)))


@pytest.fixture
def http():
    from tests.envs.mcp_server import make_server

    with serving_app(make_server().streamable_http_app()) as url, mcp_tools.closing_mcp_servers():
        yield {"mcp": f"{url}/mcp", "headers": {"X-Vault": SECRET}}


def started(folder):
    return [int(pid) for file in folder.glob("pids") for pid in file.read_text().split()]


def load_tools(entry, **limits):
    return EnvSpec(load_config(None, {"env": {"tools": entry, **limits}}).env, {}).tools


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_step_trains_on_the_servers_results(transport, request, train, tmp_path):
    def reward(conversation):
        return sum(message["content"] == "sum 5 for a key of 14" for message in conversation)

    entry = request.getfixturevalue(transport) | {"allowed_tools": "add", "shared": True}
    model = save_calling_model(tmp_path / "model", call("add", a=2, b=3))
    run = train(
        {"train.steps": 1}, model=model, reward=reward, env={"tools": entry, "max_turns": 2}
    )
    rows = saved_rollouts(run)
    assert [row["reward"] for row in rows] == [row["response"].count("sum 5") for row in rows]
    assert max(row["reward"] for row in rows) > 0
    assert not any(map(psutil.pid_exists, started(tmp_path)))
    assert not any(SECRET.encode() in data for data in snapshot(run.dir).values())


def test_a_servers_images_reach_the_conversation_if_they_are_asked_for(http):
    spec = EnvSpec(load_config(None, {"env": {"tools": http | {"images": True}}}).env, {})
    reply = SimpleNamespace(calls=[ParsedCall("draw", {})])
    (message,) = EnvAdapter(spec, make_task()).respond(reply, last=False).messages
    assert message["content"].startswith("a dot")
    assert [image.to_pil().getpixel((0, 0)) for image in message["images"]] == [(255, 0, 0)]


def test_calls_run_at_once_and_the_model_sees_errors_and_notes(http):
    reply = call("meet") * 2 + call("draw") + call("add", a="x", b=1) + call("die")
    entry = http | {"allowed_tools": ["meet", "draw", "add"]}
    episode, seen = observations(reply, "done", env={"tools": entry, "timeout": 20})
    assert seen[:3] == ["met", "met", "a dot\n[image/ppm content is not shown]"]
    assert "should be a valid integer" in seen[3]
    assert "there is no tool `die`" in seen[4]
    assert episode.counts["tool_errors"] == 2
    assert '"description": "Add two numbers."' in episode.trajectories[0].prompt_text


@pytest.mark.parametrize(
    ("transport", "shared", "counts"),
    [("stdio", False, "1212"), ("http", False, "1212"), ("http", True, "1234")],
)
def test_each_episode_has_its_own_session(transport, shared, counts, request, tmp_path):
    env = {"tools": request.getfixturevalue(transport) | {"shared": shared}}
    spec, seen = EnvSpec(load_config(None, {"env": env}).env, {}), ""
    for _ in range(2):
        episode = EnvAdapter(spec, make_task())
        for _ in range(2):
            reply = SimpleNamespace(calls=[ParsedCall("count", {})])
            seen += episode.respond(reply, last=False).messages[0]["content"]
        episode.close()
    assert seen == counts
    assert not any(map(psutil.pid_exists, started(tmp_path)[1:]))  # The first listed the tools.


def test_a_server_that_dies_or_hangs_is_replaced(stdio, tmp_path, monkeypatch):
    tools = load_tools(stdio, timeout=2)
    monkeypatch.setattr(mcp_tools, "_PROBE_SECONDS", 0.5)
    for name in ("die", "hang"):
        with pytest.raises(ServerLost, match="stopped answering"):
            tools[name].call({})
    assert tools["add"].call({"a": 1, "b": 1}).startswith("sum 2")
    assert len(started(tmp_path)) == 3


def test_a_lost_server_crashes_the_episode_and_is_not_shown_to_the_model(stdio):
    with pytest.raises(UserError, match="raised ServerLost: The MCP server"):
        observations(call("die"), "done", env={"tools": stdio})


def test_a_killed_run_leaves_no_server(stdio, tmp_path):
    entry = stdio | {"env": stdio["env"] | {"LINGER": "600"}}
    code = (
        "from burnish.config.env import EnvConfig; from burnish.envs.adapter import EnvSpec\n"
        f"import os; EnvSpec(EnvConfig(tools={entry}), {{}}).tools; os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    (pid,) = started(tmp_path)
    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).wait(30)


def test_mistakes_are_reported_at_start_up(http):
    for entry, message in [
        (http | {"allowed_tools": "ad"}, "has no tool `ad`. Did you mean `add`"),
        ([http, http], "two tools are named `add`"),
        (http | {"mcp": http["mcp"] + "/wrong"}, "did not connect"),
        ({"mcp": "no-such-program --flag"}, "there is no `no-such-program`"),
        ({"mcp": "false"}, "`false` did not connect"),
        (http | {"env": {"A": "b"}}, "`env` is for a command"),
    ]:
        with pytest.raises(UserError, match=message):
            load_tools(entry)
