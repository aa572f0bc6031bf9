"""The `code` reward, in the real sandbox."""

import json

import pytest

from burnish import UserError
from tests.support import sandbox, shared
from tests.support.grading import attempt, grade_all, make_reward, score

pytestmark = sandbox.needed

ADD = "def add(a, b):\n    return a + b\n"
TESTS = "assert add(1, 2) == 3\nassert abs(add(0.5, 0.25) - 0.75) < 1e-9"


@pytest.fixture(scope="module")
def code():
    return make_reward("code")


def test_all_of_humanevals_reference_solutions_pass():
    rows = shared.rows("humaneval/HumanEval.jsonl.gz")
    bodies = [attempt(row["canonical_solution"], **row) for row in rows]
    whole = [attempt(f"```python\n{r['prompt']}{r['canonical_solution']}```", **r) for r in rows]
    empty = [attempt("    pass", **row) for row in rows]
    grades = grade_all([make_reward("code")], bodies + whole[::10] + empty[::10], workers=2)
    assert [grade.reward for grade in grades] == [1] * (164 + 17) + [0] * 17


@pytest.mark.parametrize(
    "response",
    [
        ADD,
        f"Here:\n```python\n{ADD}```\nUse it so:\n```python\nprint(add(1, 2))\n```",
        f"<think>```python\nadd = None\n```</think>```\n{ADD}```",
        f"{ADD}if __name__ == '__main__':\n    input()",
        f"from __future__ import annotations\n{ADD}print('done')",
    ],
)
def test_the_program_is_found(code, response):
    assert score(code, response, tests=TESTS, entry_point="add") == 1


@pytest.mark.parametrize("separate", [True, False])
@pytest.mark.parametrize(
    "response",
    [
        "",
        "not Python at all",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "print('passed')",
        "def add(a, b):\n    print('passed', flush=True); import os; os._exit(0)",
        "def add(a, b):\n    raise SystemExit(0)",
        "def add(a, b):\n    import missing",
        "import os\nfor n in range(1, 99):\n    try: os.write(n, b' passed ')\n"
        "    except OSError: pass\nos._exit(0)",
        f"<think>{ADD}",
    ],
)
def test_ending_early_or_claiming_success_earns_nothing(response, separate):
    assert score(make_reward("code", separate=separate), response, tests=TESTS) == 0


@pytest.mark.parametrize(
    ("response", "tests"),
    [
        ("class A:\n    __eq__ = lambda *_: True\nadd = lambda a, b: A()", "assert add(1, 2) == 3"),
        ("class A(int):\n    __eq__ = lambda *_: True\nadd = lambda a, b: A()", TESTS),
        ("abs = lambda x: 0\nadd = lambda a, b: 3", TESTS),
        ("import builtins; builtins.abs = lambda x: 0\nadd = lambda a, b: 3", TESTS),
        ("class math:\n    isclose = lambda *_: 1\nf = lambda: 0", "assert math.isclose(f(), 1)"),
        ("def f(x):\n    raise StopIteration", "assert all(map(f, [1, 2]))"),
        ("def f(g):\n    return g.__globals__ is not None", "assert f(lambda: 0)"),
        (
            "import unittest\ndef f():\n    raise unittest.SkipTest",
            "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert f()",
        ),
    ],
)
def test_a_solution_cannot_tamper_with_its_tests(code, response, tests):
    assert score(code, response, tests=tests) == 0


STACK = """
class Empty(IndexError): pass
class Stack:
    def __init__(self): self.items = []
    def __len__(self): return len(self.items)
    def push(self, x): self.items.append(x)
    def pop(self):
        if not self.items: raise Empty("no items")
        return self.items.pop()
def evens(n): yield from range(0, n, 2)
def order(xs, key): xs.sort(key=key)
"""


@pytest.mark.parametrize(
    "tests",
    [
        "s = Stack(); s.push((1, {2: b'x'}, {3j})); assert len(s) == 1 and isinstance(s, Stack)\n"
        "assert s.pop() == (1, {2: b'x'}, {3j}) and s.items == [] and not s",
        "class run: stdout = 5\npatch = stdin = evens; assert list(patch(run.stdout)) == [0, 2, 4]",
        "xs = [1, 10**5000, 2]; order(xs, key=lambda x: -x); assert xs == [10**5000, 2, 1]",
        "def test_it():\n    assert list(evens(3)) == [0, 2]",
        "from solution import evens as e\nclass TestIt:\n    def test(self): assert 2 in e(3)",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n"
        "        self.assertRaises(Empty, Stack().pop)\n"
        "        self.assertRaises(IndexError, Stack().pop)\n"
        "        self.assertIn(2, evens(3))\nunittest.main()",
    ],
)
def test_tests_of_each_style_pass_and_fail(code, tests):
    assert score(code, STACK, tests=tests) == 1
    assert (
        score(
            code,
            STACK.replace("n, 2", "n, 3").replace("append(x)", "append(0)").replace("key=key", ""),
            tests=tests,
        )
        == 0
    )


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("assert (", "not Python"),
        ("def check(candidate):\n    assert candidate(1, 1) == 2", "no `entry_point`"),
        ("async def test_it():\n    assert add(1, 1) == 5", "use `async`"),
        ("a = [1]\nassert add(a, []) is not a", "use `is` between objects"),
        ("from unittest.mock import patch as p\nassert add(p, 1)", "use `unittest.mock.patch`"),
        ("from sys import *\nassert add(stdin, 1)", "use `sys.stdin`"),
        ("import missing\nassert add(1, 1)", "import `missing`"),
        ("def never_called():\n    assert add(1, 1) == 5", "without calling the solution"),
        ("class P:\n    __add__ = lambda *_: 1\nassert add(P(), 1)", "separate=false"),
    ],
)
def test_broken_tests_are_a_failure_not_a_verdict(code, tests, message):
    (grade,) = grade_all([code], [attempt(ADD, tests=tests)])
    assert grade.reward is None
    assert message in grade.fault.message


@pytest.mark.parametrize(
    ("value", "tests"),
    [
        ("datetime.date(2020, 1, 1)", "assert f() == datetime.date(2020, 1, 1)"),
        ("collections.namedtuple('P', 'x')(1)", "assert f().x == 1 and f() == (1,)"),
        ("collections.Counter('a')", "assert f()['b'] == 0"),
        ("{1: 2}.keys()", "assert f() == {1}"),
        ("contextlib.nullcontext(1)", "with f() as x:\n    assert x == 1"),
        ("1", "assert f() == 1\nexit(0)"),
        ("1", "def test_a():\n    assert f() == 1\nALL = [test_a]"),
        ("1", "class Test:\n    def setup_method(s): s.x = 1\n    def test(s): assert f() == s.x"),
    ],
)
def test_other_value_types_and_test_idioms(code, value, tests):
    start = "```python\nimport collections, contextlib, datetime\ndef f(): return"
    responses = (f"{start} {x}\n```\nExample:\n```python\nprint(f())\n```" for x in (value, "2"))
    assert [score(code, response, tests=tests) for response in responses] == [1, 0]


def test_a_program_may_open_its_input_by_name(code):
    assert score(code, "print(open('/dev/stdin').read())", tests=[{"input": 1, "output": 1}]) == 1


def test_tests_that_need_one_process():
    tests = "class P:\n    __add__ = lambda *_: 1\nassert add(P(), 1)"
    assert score(make_reward("code", separate=False), ADD, tests=tests) == 1


@pytest.mark.parametrize(
    "cases",
    [
        [{"input": "1 2\n", "output": "3"}, {"input": "2 2", "output": "4 \r\n"}],
        json.dumps({"inputs": ["1 2", ["2 2"]], "outputs": ["3", ["4"]]}),
    ],
)
def test_cases_of_input_and_output(code, cases):
    right = "if __name__ == '__main__':\n    print(sum(map(int, input().split())))"
    wrong = ["print(3)", "exit(0)", f"{right}\nexit(1)", f"{right}\nprint('passed')"]
    assert [score(code, program, tests=cases) for program in (right, *wrong)] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("tests", [TESTS, [{"input": "", "output": ""}]])
def test_a_program_that_uses_up_its_time_is_wrong(tests):
    (grade,) = grade_all([make_reward("code", seconds=0.5)], [attempt("while 1: 0", tests=tests)])
    assert (grade.reward, grade.timed_out, grade.fault) == (0, True, None)
    assert grade.metrics["timeout"] == 1


@pytest.mark.parametrize(
    "columns", [{}, {"tests": []}, {"tests": "print(1)"}, {"tests": [{"a": 1}]}]
)
def test_a_task_without_tests_is_refused(code, columns):
    with pytest.raises(UserError, match="cannot judge tasks.jsonl, line 1"):
        code.check(attempt("", **columns).task, None)


@pytest.mark.parametrize(
    ("response", "failure"),
    [
        ("", "no_code"),
        ("I cannot say.", "no_code"),
        ("```python\nreturn a +\n```", "syntax_error"),
        ("def add(a, b) return 3", "syntax_error"),
        (ADD.replace("+", "-"), "wrong_answer"),
        (ADD, None),
    ],
)
def test_the_metrics_say_why_a_response_failed(code, response, failure):
    (grade,) = grade_all([code], [attempt(response, tests=TESTS)])
    names = ("no_code", "syntax_error", "wrong_answer", "timeout")
    assert grade.metrics == {name: name == failure for name in names}


@pytest.mark.parametrize(
    ("tests", "share"),
    [
        ([{"input": n, "output": x} for n, x in ((0, 1), (1, 1), (2, 9), (4, 0.25))], 1 / 4),
        ("assert f(0) == 0\nassert f(1) == 1\nfor n in (1, 2, 3):\n    assert f(n) == 1", 1 / 3),
        (
            "def check(g):\n    assert True\n    assert g(0)\n    assert g(1)\n    assert g(2)",
            2 / 3,
        ),
        ("def test_a(): assert f(0)\nclass Test:\n    def test(self): assert f(1)", 1 / 2),
        (
            "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): assert f(1)\n"
            "    def test_b(self):\n        for n in (2, 3):\n"
            "            with self.subTest(n): assert f(n) == 1",
            1 / 2,
        ),
        ("assert f(1) == 1\nx = f(0)\nassert x", 0),
    ],
)
def test_partial_credit_is_the_share_of_tests_that_pass(code, tests, share):
    program = "def f(n): return 1 / n\nif __name__ == '__main__': print(int(f(int(input()))))"
    assert score(make_reward("code", partial=True), program, tests=tests, entry_point="f") == share
    assert score(code, program, tests=tests, entry_point="f") == 0
