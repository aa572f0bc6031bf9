import asyncio
import functools
import sys

import numpy as np
import pytest
import torch

from burnish import UserError
from burnish.rewards import grading
from burnish.rewards.calling import Reward
from burnish.rewards.finding import find_reward, forgetting_imports
from burnish.rewards.naming import name_reward
from burnish.types import Grade
from tests.support import parts

TASK = parts.make_task([{"role": "user", "content": "q"}], "7", level=3, response="a column")


@pytest.fixture(autouse=True)
def _forget_imports():
    with forgetting_imports():
        yield


def grade(*functions, weights=(1, 1), count=1):
    rewards = [Reward(f"m:f{n}", f, weights[n]) for n, f in enumerate(functions)]
    return grading.grade(rewards, [(TASK, parts.make_trajectory(text="said"))] * count)[0]


def test_a_function_takes_what_it_names():
    got = {}
    grade(lambda answer, /, level, *, response, extra=5: got.update(locals()))
    assert [got[name] for name in ("answer", "level", "response", "extra")] == ["7", 3, "said", 5]
    grade(lambda **everything: got.update(everything))
    assert (got["prompt"], got["finish"], got["response_ids"]) == (TASK.prompt, "stop", [10, 11])


def test_a_function_cannot_change_the_task():
    grade(lambda prompt: prompt.clear())
    assert TASK.prompt


@pytest.mark.parametrize("value", [1, True, np.float32(1), np.bool_(True), torch.tensor(1.0)])
def test_any_kind_of_number(value):
    assert grade(lambda: value) == Grade(1.0, {})


def test_a_dict_and_none():
    assert grade(lambda: {"reward": 0.5, "tidy": True, "why": "text"}) == Grade(0.5, {"tidy": 1.0})
    assert grade(lambda: None) == grade(lambda: {"reward": None}) == Grade(None, {})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: float("nan"), "returned nan"),
        (lambda: {"reward": float("inf")}, "returned inf"),
        (lambda: "1", "returned '1'"),
        (lambda: [1.0], "returned [1.0]"),
        (lambda: np.ones(2), "not a finite number"),
        (lambda: {"score": 1}, "no `reward` in it"),
        (lambda: 1 / 0, f"raised ZeroDivisionError: division by zero (at {__file__}:"),
        (lambda: sys.exit(0), "raised SystemExit"),
    ],
)
def test_a_broken_function_is_a_failure_not_a_zero(function, message):
    result = grade(function)
    assert result.reward is None
    assert "On tasks.jsonl, line 1, the reward `m:f0`" in result.error
    assert message in result.error


def test_a_weighted_list():
    assert grade(lambda: 1, lambda: 4, weights=(2, 0.25)) == Grade(3.0, {"f0": 1, "f1": 4})
    assert grade(lambda: 1, lambda: None).reward is None


def test_async_functions_run_together_even_inside_a_running_loop():
    async def in_a_notebook():
        barrier = asyncio.Barrier(5)

        async def meet(response):
            await asyncio.wait_for(barrier.wait(), timeout=20)
            return len(response)

        return grade(meet, count=5)

    assert asyncio.run(in_a_notebook()) == Grade(4.0, {})


@pytest.mark.parametrize("kind", [KeyError, asyncio.CancelledError])
def test_an_async_function_that_raises(kind):
    async def broken():
        raise kind

    assert f"raised {kind.__name__}" in grade(broken).error


def test_an_async_functions_own_lock_outlasts_a_call():
    lock = asyncio.Lock()

    async def in_turn():
        async with lock:
            await asyncio.sleep(0)
        return 1

    assert grade(in_turn, count=9) == grade(in_turn, count=9) == Grade(1.0, {})


def test_parts_with_one_name_keep_their_metrics_apart():
    rewards = [Reward("a.py:f", lambda: 1), Reward("b.py:f", lambda: 2)]
    (result,) = grading.grade(rewards, [(TASK, parts.make_trajectory())])
    assert result.metrics == {"a.py:f": 1, "b.py:f": 2}


def test_the_next_run_gets_its_own_neighbours(tmp_path):
    for value in (1, 2):
        folder = tmp_path / str(value)
        folder.mkdir()
        (folder / "neighbour.py").write_text(f"VALUE = {value}")
        (folder / "own.py").write_text("import neighbour\ndef f(): return neighbour.VALUE")
        with forgetting_imports():
            assert find_reward(f"{folder}/own.py:f", {})() == value
        assert str(folder) not in sys.path


def test_what_a_function_needs_is_checked_before_any_work():
    with pytest.raises(UserError, match="takes `levle`.*Did you mean `level`"):
        Reward("f", lambda levle: 0).check([TASK])
    with pytest.raises(UserError, match="needs an answer, and tasks.jsonl, line 1 has none"):
        Reward("f", lambda answer: 0).check([TASK, parts.make_task(answer=None)])


def test_a_file_may_have_any_name_and_import_its_neighbours(tmp_path):
    (tmp_path / "its_helper.py").write_text("VALUE = 3")
    (tmp_path / "math.py").write_text(
        "import math, dataclasses, its_helper\n"
        "@dataclasses.dataclass\nclass A:\n    x: 'int'\n"
        "def score(): return math.sqrt(its_helper.VALUE ** 2)"
    )
    assert find_reward(f"{tmp_path}/math.py:score", {})() == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maths", "Did you mean `math`"),
        ("{}/gone.py:f", "there is no file at"),
        ("{}/good.py:scroe", "Did you mean `score`"),
        ("{}/good.py:LIMIT", "is not a function"),
        ("{}/bad.py:f", "raised SyntaxError.*line 1"),
        ("no_such_module:f", "raised ModuleNotFoundError"),
        ("__main__:<lambda 1234>", "passed as a Python object"),
    ],
)
def test_a_bad_name(tmp_path, name, message):
    (tmp_path / "good.py").write_text("LIMIT = 1\ndef score(): pass")
    (tmp_path / "bad.py").write_text("def (")
    with pytest.raises(UserError, match=message):
        find_reward(name.format(tmp_path), {})


def test_names_are_stable_and_tell_functions_apart():
    class Judge:
        def __call__(self):
            pass

    first = lambda response: len(response) > 1  # noqa: E731
    assert name_reward(first) == name_reward(lambda response: len(response) > 1)
    assert name_reward(first) != name_reward(lambda response: len(response) > 2)
    assert name_reward(first) != name_reward(lambda prompt: len(prompt) > 1)
    assert name_reward(lambda k=1: k) != name_reward(lambda k=-1: k)
    assert name_reward(Judge()) == name_reward(Judge())
    assert name_reward(parts.hash_reward) == "tests.support.parts:hash_reward"
    assert name_reward(functools.partial(first, [1])) != name_reward(functools.partial(first, [2]))


def test_what_is_bound_to_a_function_is_not_in_its_name():
    assert "hunter" not in name_reward(functools.partial(parts.hash_reward, api_key="hunter2"))
