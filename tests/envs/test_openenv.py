"""Real OpenEnv servers as environments."""

import importlib
from contextlib import closing

import pytest

from burnish import UserError
from burnish.config.env import EnvConfig
from burnish.envs.adapter import EnvSpec
from burnish.envs.tools import ServerLost
from tests.envs.support import call, observations, saved_rollouts, serving_app
from tests.support.parts import make_task
from tests.support.scripted import play

pytestmark = pytest.mark.agents


@pytest.fixture(scope="module")
def servers():
    return importlib.import_module("tests.envs.openenv_servers")


@pytest.fixture(scope="module")
def walk(servers):
    with serving_app(servers.walk_app()) as url:
        yield f"openenv:{url}"


def test_a_step_trains_on_the_librarys_own_environment(train, tmp_path, monkeypatch):
    """It pays 0.1 for each character, and its server allows one session for the twelve episodes."""
    from openenv.cli.commands.init import init

    init("echo_env", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    with serving_app(importlib.import_module("echo_env.server.app").app) as url:
        env = {"name": f"openenv:{url}", "max_turns": 1}
        run = train({"train.steps": 1, "reward": []}, env=env, data={"val_fraction": 0})
    rows = saved_rollouts(run)
    assert len(rows) == 12
    for row in rows:
        assert row["reward"] == pytest.approx(min(1, len(row["response"]) / 10))
        assert "environment ready" in row["prompt"]


def test_a_structured_action_is_a_tool_whose_calls_run_in_order(walk):
    left, far = call("act", direction="left"), call("act", direction="right", steps=4)
    env = {"name": walk, "options": {"columns_taken": "goal"}, "max_turns": 2}
    episode, seen = observations(
        call("act", direction="up") + left, far + left, env=env, task=make_task(seed="5.0", goal=8)
    )
    assert 'p\n\n{"at": 5, "goal": 8}</s>' in episode.trajectories[0].prompt_text
    assert "direction: 'up' is not one of" in seen[0]
    assert seen[1:] == ['{"at": 4, "goal": 8}']
    assert (episode.grade.reward, episode.finish, episode.counts["tool_calls"]) == (10, "stop", 3)


def test_a_group_without_a_seed_starts_from_one_state(walk):
    env = {"name": walk, "options": {"observation_fields": "at"}}
    groups = [play(*[["stay"]] * 3, env=env, task=make_task(row=row)) for row in (1, 2)]
    first, second = ({x.trajectories[0].prompt_text for x in group} for group in groups)
    assert len(first) == len(second) == 1
    assert first != second


def test_an_mcp_environment_has_its_own_state_in_each_episode(servers):
    script = [call("deposit", coins=2) + call("deposit", coins="many"), "done"]
    with serving_app(servers.piggybank_app()) as url:
        episodes = play(script, script, env=f"openenv:{url}")
        with pytest.raises(UserError, match="the model has no prompt"):
            play(script, env=f"openenv:{url}", task=make_task(""))
    for episode in episodes:
        assert "now 2" in episode.trajectories[0].text
        assert (episode.grade.reward, episode.counts["tool_errors"]) == (2 + 2, 1)


def test_a_lost_session_is_not_replaced_by_a_new_environment(servers):
    with serving_app(servers.walk_app()) as url:
        spec = EnvSpec(EnvConfig(name=f"openenv:{url}"), {})
        session, tool = spec.make_env(), spec.tools["act"]
    with closing(session), pytest.raises(ServerLost, match="service restart"):
        session.call_tool(tool, {"direction": "left"})


def test_mistakes_are_reported_at_start_up(walk):
    for changes, message in [
        ({"name": f"{walk}/wrong"}, "failed at start-up: Failed to connect"),
        ({"name": "openenv:localhost"}, "needs a server's URL"),
        ({"options": {"action_field": "step"}}, "Did you mean `steps`"),
        ({"options": {"action_field": "steps"}}, "also needs `direction`"),
        ({"options": {"observation_fields": "goals"}}, "no field `goals`"),
        ({"options": {"columns_taken": "goal"}}, "`goal`, which is not a column"),
    ]:
        with pytest.raises(UserError, match=message):
            play(["stay"], env={"name": walk} | changes)
    other = EnvSpec(EnvConfig(name=walk), {})
    held = closing(other.make_env()), closing(other.make_env())
    with held[0], held[1], pytest.raises(UserError, match="other clients hold all"):
        play(["stay"], env={"name": walk, "timeout": 1})
