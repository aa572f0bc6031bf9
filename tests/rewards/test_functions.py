"""Users' reward functions: how they are found, what they receive and what they may return."""

import asyncio
import functools
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from burnish import UserError
from burnish.config.fields import RewardConfig
from burnish.plugins.finding import isolated_imports
from burnish.plugins.serialization import name_object
from burnish.rewards.reward_function import RewardFunction
from burnish.types import Grade, RewardInput
from tests.support import parts, vision
from tests.support.grading import grade_all, make_reward

TASK = parts.make_task([{"role": "user", "content": "q"}], "7", level=3, response="a column")
ATTEMPT = RewardInput(TASK, "said", (10, 11))


@pytest.fixture(autouse=True)
def _forget_imports():
    with isolated_imports():
        yield


def grade(*functions, weights=(1, 1), count=1):
    rewards = [make_reward(f, f"m:f{n}", weight=weights[n]) for n, f in enumerate(functions)]
    return grade_all(rewards, [ATTEMPT] * count)[0]


def find_reward(name):
    return RewardFunction(RewardConfig(name=name), {}).function


def test_a_function_gets_the_arguments_that_it_names():
    got = {}
    grade(lambda answer, /, level, *, response, extra=5: got.update(locals()))
    assert [got[name] for name in ("answer", "level", "response", "extra")] == ["7", 3, "said", 5]
    grade(lambda **everything: got.update(everything))
    assert (got["prompt"], got["finish"], got["response_ids"]) == (TASK.prompt, "stop", [10, 11])


def test_a_batched_function_gets_each_episodes_own_image():
    def reward(completions, image):
        return [x.width if x else 0 for x in image]

    images = [(), (vision.make_image(0, width=3),), (vision.make_image(0, width=5),)]
    attempts = [RewardInput(replace(TASK, images=x), "said") for x in images]
    assert [x.reward for x in grade_all([make_reward(reward)], attempts)] == [0, 3, 5]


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
        (lambda: {"points": 1}, "no `reward` in it"),
        (lambda: 1 / 0, f"raised ZeroDivisionError: division by zero (at {__file__}:"),
        (lambda: sys.exit(0), "raised SystemExit"),
    ],
)
def test_a_broken_function_is_a_failure_not_a_zero(function, message):
    result = grade(function)
    assert result.reward is None
    assert "On tasks.jsonl, line 1, the reward `m:f0`" in result.fault.message
    assert message in result.fault.message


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

    assert f"raised {kind.__name__}" in grade(broken).fault.message


def test_an_async_functions_own_lock_outlasts_a_call():
    lock = asyncio.Lock()

    async def in_turn():
        async with lock:
            await asyncio.sleep(0)
        return 1

    assert grade(in_turn, count=9) == grade(in_turn, count=9) == Grade(1.0, {})


def test_parts_with_one_name_keep_their_metrics_apart():
    rewards = [make_reward(lambda: 1, "a.py:f"), make_reward(lambda: 2, "b.py:f")]
    (result,) = grade_all(rewards, [ATTEMPT])
    assert result.metrics == {"a.py:f": 1, "b.py:f": 2}


def test_the_next_run_imports_its_own_sibling_modules(tmp_path):
    for value in (1, 2):
        folder = tmp_path / str(value)
        folder.mkdir()
        (folder / "neighbour.py").write_text(f"VALUE = {value}")
        (folder / "own.py").write_text("import neighbour\ndef f(): return neighbour.VALUE")
        with isolated_imports():
            assert find_reward(f"{folder}/own.py:f")() == value
        assert str(folder) not in sys.path


def test_what_a_function_needs_is_checked_before_any_work():
    with pytest.raises(UserError, match="takes `levle`.*Did you mean `level`"):
        make_reward(lambda levle: 0).check(TASK, None)
    with pytest.raises(UserError, match="takes `completion`.*Did you mean `response`"):
        make_reward(lambda completion: 0).check(parts.make_task(solution="a"), None)
    with pytest.raises(UserError, match="needs an answer, and tasks.jsonl, line 1 has none"):
        make_reward(lambda answer: 0).check(TASK, parts.make_task(answer=None))


def test_a_file_may_have_any_name_and_import_sibling_modules(tmp_path):
    (tmp_path / "its_helper.py").write_text("VALUE = 3")
    (tmp_path / "math.py").write_text(
        "import math, dataclasses, its_helper\n"
        "@dataclasses.dataclass\nclass A:\n    x: 'int'\n"
        "def score(): return math.sqrt(its_helper.VALUE ** 2)"
    )
    assert find_reward(f"{tmp_path}/math.py:score")() == 3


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
        find_reward(name.format(tmp_path))


def test_names_are_stable_and_tell_functions_apart():
    class Judge:
        def __call__(self):
            pass

    first = lambda response: len(response) > 1  # noqa: E731
    assert name_object(first) == name_object(lambda response: len(response) > 1)
    assert name_object(first) != name_object(lambda response: len(response) > 2)
    assert name_object(first) != name_object(lambda prompt: len(prompt) > 1)
    assert name_object(lambda k=1: k) != name_object(lambda k=-1: k)
    assert name_object(Judge()) == name_object(Judge())
    assert name_object(parts.hash_reward) == "tests.support.parts:hash_reward"
    assert name_object(functools.partial(first, [1])) != name_object(functools.partial(first, [2]))


def test_what_is_bound_to_a_function_is_not_in_its_name():
    assert "hunter" not in name_object(functools.partial(parts.hash_reward, api_key="hunter2"))


def test_a_column_is_found_whatever_its_case_and_spaces():
    task = parts.make_task(**{" Target Words": 3, "class": 4})
    reward = make_reward(lambda target_words, columns: target_words + columns["class"])
    reward.check(task, None)
    assert grade_all([reward], [RewardInput(task, "")]) == [Grade(7.0)]


def test_options_are_arguments_and_a_misspelled_one_is_refused():
    assert grade_all([make_reward(lambda bonus: bonus, bonus=3)], [ATTEMPT]) == [Grade(3.0)]
    with pytest.raises(UserError, match="no option `bonnus`.*`bonus`"):
        make_reward(lambda bonus=1: bonus, bonnus=3)


def test_an_async_function_that_never_returns_is_a_failure():
    async def waits(response):
        await asyncio.sleep(0 if response else 3600)
        return 1

    attempts = [RewardInput(TASK, ""), ATTEMPT]
    late, prompt = grade_all([make_reward(waits)], attempts, timeout=0.5, concurrency=1)
    assert (late.reward, prompt.reward) == (None, 1)
    assert "no result in 0.5 s" in late.fault.message
