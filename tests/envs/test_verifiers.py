"""Real verifiers environments as agents and as data."""

import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from burnish import UserError
from burnish.config.load import load_config
from burnish.data.readers.opening import read_source
from tests.envs.support import call, saved_rollouts
from tests.support.parts import make_task
from tests.support.scripted import play
from tests.support.servers import require_loopback_only

pytestmark = pytest.mark.agents

CLASSIC, TASKSET = "verifiers:verifiers-classic", "verifiers:verifiers-taskset"
LOCAL = {"agent": {"runtime": {"type": "subprocess"}}}


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    require_loopback_only()
    monkeypatch.syspath_prepend(Path(__file__).parent)


def number_in(row):
    return int(next(filter(str.isdigit, row["prompt"])))


def test_a_step_trains_on_an_environments_own_tasks_and_rubric(train):
    handler = signal.getsignal(signal.SIGTERM)
    env = {"name": CLASSIC, "options": {"kind": "length", "size": 3}}
    run = train({"train.steps": 1, "reward": []}, env=env, data={"val": CLASSIC})
    rows = saved_rollouts(run)
    assert {number_in(row) for row in rows} == {1, 2}
    for row in rows:
        assert row["reward"] == len(row["response"]) + 100 * number_in(row)
    evaluated = pq.read_table(min(run.dir.glob("eval*/*.parquet"))).to_pylist()
    assert {number_in(row) for row in evaluated} == {0}
    assert signal.getsignal(signal.SIGTERM) is handler
    changed = load_config(str(run.dir), {"env.options.size": 9}).data
    assert changed.train == changed.val == f'{CLASSIC}?options={{"kind":"length","size":9}}'


def test_a_finished_run_notices_an_edited_package(train, tmp_path, monkeypatch):
    (package := tmp_path / "edited_env").mkdir()
    (package / "__init__.py").write_text("from verifiers_classic import load_environment")
    monkeypatch.syspath_prepend(tmp_path)
    env = {"name": "verifiers:edited-env", "options": {"kind": "length", "size": 3}}
    train({"train.steps": 1, "reward": []}, env=env, data={})
    (package / "rubric.py").write_text("POINTS = 2")
    with pytest.raises(UserError, match="code of `edited-env`.* has changed"):
        train({"train.steps": 1, "reward": []}, env=env, data={})


def test_a_step_trains_on_a_taskset_through_its_harness(train):
    settings = {"train.steps": 1, "reward": [], "rollout.samples_per_prompt": 2}
    run = train(settings, env={"name": TASKSET, "options": LOCAL}, data={})
    rows = saved_rollouts(run)
    assert len(rows) == 6
    for row in rows:
        assert row["reward"] == 2 * (len(row["response"].strip()) + 100 * number_in(row))


def test_tools_run_in_the_library_and_limits_keep_the_rubrics_reward():
    use, task = call("double", number=4), make_task("twice 4?", "8", info={"points": 7})
    solved, silent, endless = play(
        [use, "8"], [""], [use] * 2, env={"name": CLASSIC, "max_turns": 2}, task=task
    )
    (trajectory,) = solved.trajectories
    assert trajectory.prompt_text.startswith("<s><system>Be brief.")
    assert "<tool_response>\n8\n" in trajectory.text
    assert (solved.grade.reward, solved.grade.metrics["double_calls"]) == (7 + 0.5 * 2, 1)
    assert (silent.grade.reward, silent.finish) == (0, "stop")
    assert (endless.grade.reward, endless.finish) == (0.5, "length")


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_the_librarys_reasoning_gym_environment_grades_its_own_tasks():
    env = {"name": CLASSIC, "options": {"kind": "gym"}}
    *_, (_, _, row, _) = read_source(load_config(None, {"env": env}).data.train, "data.train", None)
    total = eval(row["question"].rpartition(":")[2].rstrip(" ="))
    scripts = [f"<answer>{total}</answer>"], ["<answer>none</answer>"]
    episodes = play(*scripts, env=env, task=make_task(**row))
    assert [episode.grade.reward for episode in episodes] == [1, 0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("verifiers:owner/absent-env", {}, "is not installed. Install its package, `absent_env`"),
        (CLASSIC, {"sizes": 1}, "did not load: .*unexpected keyword argument 'sizes'"),
        (CLASSIC, {"api_key": "abcd1234"}, "holds a secret"),
        (TASKSET, {}, "may install packages"),
        (TASKSET, {"id": "user-sim"}, "Only one can be trained"),
        (TASKSET, LOCAL | {"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "has a judge"),
    ],
)
def test_what_is_refused_at_start_up(name, options, message):
    with pytest.raises(UserError, match=message):
        play(["a"], env={"name": name, "options": options})


def test_a_reward_functions_exception_is_a_failure_and_not_a_zero():
    task = make_task("twice 4?", "8", info={"points": 7})
    graded, failed = play(["8"], ["raise"], env={"name": CLASSIC}, task=task)
    assert graded.grade.reward == 7.5
    assert (failed.grade.reward, failed.finish) == (None, "error")
    assert "the judge is down" in str(failed.grade.fault)
