"""By default, a response that times out is never reinforced."""

import threading
import zlib

import pytest

from burnish import Env, Step
from burnish.config.schema import GradingConfig
from burnish.rewards.grading import check_failures, lower_timeout_rewards
from burnish.types import Episode, Grade, Group, Task
from tests.support import stock

TIMEOUT = Grade(0.0, timed_out=True)


def times_out(response):
    return zlib.crc32(response.encode()) % 3 == 0


def always_wrong(response):
    """Report a timeout as the `code` reward does, so that the test need not wait for one."""
    return TIMEOUT if times_out(response) else -1


def timed_out_rows(run):
    rows = [row for row in stock.rollouts(run.dir, 1) if times_out(row["response"])]
    assert len(rows) == run.metrics[1]["reward/timed_out"] > 0
    return rows


def make_group(source, *grades):
    grades = [grade if isinstance(grade, Grade) else Grade(grade) for grade in grades]
    return Group(Task("", "", {}, "", source), [Episode([], grade, "stop") for grade in grades])


@pytest.mark.parametrize(("reward", "effect"), [("auto", "count as wrong."), (1, "which is 1.")])
def test_the_warning_says_what_a_timeout_gets(caplog, reward, effect):
    check_failures([TIMEOUT], GradingConfig(timeout_reward=reward), "")
    assert caplog.messages[0].endswith(effect)


def test_timeout_rewards_on_a_worked_example():
    groups = [
        make_group("a", 1, 1, TIMEOUT),
        make_group("a", 1, -2, None, TIMEOUT),
        make_group("a", -1, TIMEOUT),
        make_group("a", TIMEOUT, TIMEOUT),
        make_group("b", TIMEOUT),
    ]
    rewards = [group.rewards for group in lower_timeout_rewards(groups)]
    assert rewards == [[1, 1, 0], [1, -2, None, -2], [-1, -1], [-2, -2], [0]]


@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "grpo"},
        {"name": "grpo", "overlong_buffer": 11},
        {"name": "reinforce_pp", "gamma": 0.5},
        {"name": "remax", "gamma": 0.5},
        {"name": "ppo", "lam": 0.5},
        {"estimator": lambda rewards: rewards + 5},
    ],
    ids=["grpo", "overlong", "reinforce_pp", "remax", "ppo", "own"],
)
def test_no_algorithm_gives_a_timeout_a_positive_advantage(train, algorithm):
    run = train({"train.steps": 1}, reward=always_wrong, algorithm=algorithm)
    assert max(row["advantage"] for row in timed_out_rows(run)) <= 0
    assert run.metrics[1]["reward/mean"] == -1


def test_timeouts_do_not_raise_the_held_out_score(train, tmp_path):
    held_out = tmp_path / "held_out.csv"
    held_out.write_text("question,answer\n" + "".join(f"say {n},{n}\n" for n in range(12)))
    settings = {"train.steps": 0, "data.val": held_out, "eval.temperature": 1}
    (metrics,) = train(settings, reward=always_wrong).metrics
    assert metrics["val/timed_out"] > 0
    assert metrics["val/reward"] == -1


def test_an_explicit_timeout_reward_is_used_as_it_is(train):
    run = train({"train.steps": 1, "grading.timeout_reward": 0}, reward=always_wrong)
    rows = timed_out_rows(run)
    assert {row["reward"] for row in rows} == {0}
    assert max(row["advantage"] for row in rows) > 0


def test_an_episode_that_times_out_does_not_escape_its_penalties(train):
    release = threading.Event()

    class Costly(Env):
        def step(self, response):
            if times_out(response):
                release.wait()
            return Step("", -1, True)

    try:
        run = train({"train.steps": 1, "reward": []}, env={"name": Costly, "timeout": 0.5})
    finally:
        release.set()
    assert run.metrics[1]["reward/timed_out"] > 0
    assert {(row["reward"], row["advantage"]) for row in stock.rollouts(run.dir, 1)} == {(-1, 0)}
