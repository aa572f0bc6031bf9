"""The `reasoning_gym` reward, against the library's scorers called directly."""

import pytest
import reasoning_gym

from burnish import UserError
from burnish.config.schema import DataConfig
from burnish.data.splits import load_splits
from burnish.rewards.builtin import gym as gym_reward
from burnish.types import RewardInput, Task
from tests.support import sandbox
from tests.support.grading import attempt, grade_all, make_reward, score

pytestmark = sandbox.needed

# These scorers pass the answer to `eval` or to SymPy's `parse_expr`.
EVALUATING = (
    "binary_matrix countdown intermediate_integration n_queens polynomial_multiplication puzzle24 "
    "simple_integration spiral_matrix string_insertion"
).split()
# The rows of these hold values that JSON would change, or their scorers use other packages.
OTHERS = "arc_1d graph_color rubiks_cube shortest_path time_intervals word_ladder".split()


@pytest.fixture(scope="module")
def gym():
    return make_reward("reasoning_gym", partial=True)


def example(name, seed=0):
    return reasoning_gym.create_dataset(name, size=1, seed=seed)[0]


@pytest.mark.parametrize("name", ["countdown", "leg_counting", "word_sorting"])
def test_only_a_right_answer_gets_a_reward(name):
    config = DataConfig(train=f"gym:{name}?size=5", val=f"gym:{name}?size=5")
    (tasks,), (held_out,) = load_splits(config)
    assert not {task.prompt for task in tasks} & {task.prompt for task in held_out}
    forms = ("{}", "So <answer>{}</answer>", "0 or {}", "")
    inputs = [RewardInput(task, form.format(task.answer)) for task in tasks for form in forms]
    grades = grade_all([make_reward("reasoning_gym")], inputs)
    assert [grade.reward for grade in grades] == [1, 1, 0, 0] * 5


def score_row(reward, response, row):
    task = Task(row["question"], row["answer"], row, "gym")
    (grade,) = grade_all([reward], [RewardInput(task, response)])
    assert grade.fault is None
    return grade.reward


@pytest.mark.parametrize("name", EVALUATING + OTHERS)
def test_scores_are_the_librarys(gym, name):
    row = example(name)
    right = row["answer"] or row["metadata"].get("example_correct_answer")
    answers = [str(right), f"It equals {right}", str(example(name, seed=1)["answer"])]
    scorer = reasoning_gym.get_score_answer_fn(name)
    assert [score_row(gym, a, row) for a in answers] == [scorer(a, row) for a in answers]


@pytest.mark.parametrize("name", EVALUATING)
def test_an_answer_cannot_write_a_file_on_the_host(gym, name, tmp_path, monkeypatch):
    monkeypatch.setattr(gym_reward, "_ANSWER_TOKENS", {})  # The sandbox alone must prevent it.
    row, marker = example(name), tmp_path / "marker"
    answer = f"open({str(marker)!r}, 'w').close()"
    assert score_row(gym, answer, row) < 1
    assert not marker.exists()
    reasoning_gym.get_score_answer_fn(name)(answer, row)  # The library alone does write it.
    assert marker.exists()


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("simple_integration", "integrate({integrand})"),
        ("intermediate_integration", "integrate({integrand})"),
        ("polynomial_multiplication", "expand({polynomial_expr})"),
        ("n_queens", "[x.split() for x in entry['metadata']['valid_answers'][0].splitlines()]"),
        ("spiral_matrix", "oracle_answer.split()"),
        ("string_insertion", "oracle_answer"),
    ],
)
def test_an_answer_cannot_have_the_scorer_solve_the_task(gym, name, answer):
    row = example(name)
    answer = answer.format(**row["metadata"])
    assert reasoning_gym.get_score_answer_fn(name)(answer, row) > 0
    assert score_row(gym, answer, row) == 0


@pytest.mark.parametrize("name", EVALUATING)
def test_the_librarys_own_answers_are_allowed(name):
    for row in reasoning_gym.create_dataset(name, size=6, seed=0):
        is_unevaluated = "Integral" in row["answer"]  # That would pass for any integrand.
        assert bool(gym_reward._ANSWER_TOKENS[name].sub("", row["answer"])) == is_unevaluated


def test_an_answer_cannot_change_the_scores_of_later_ones(gym, monkeypatch):
    monkeypatch.setattr(gym_reward, "_ANSWER_TOKENS", {})  # The sandbox alone must prevent it.
    row = example("countdown")
    module = "__import__('sys').modules['reasoning_gym.games.countdown']"
    for answer in (f"setattr({module}, 'parse_expr', None)", "__import__('os')._exit(0)"):
        assert score_row(gym, answer, row) < 1
        assert score_row(gym, row["answer"], row) == 1


def test_an_answer_that_makes_the_scorer_raise_is_wrong(gym):
    row = example("prime_factorization")
    with pytest.raises(ValueError, match="invalid literal"):
        reasoning_gym.get_score_answer_fn("prime_factorization")("I do not know", row)
    assert score_row(gym, "<answer>I do not know</answer>", row) == 0


def test_a_row_whose_own_answer_makes_the_scorer_raise_is_a_failure(gym):
    row = example("prime_factorization") | {"answer": "unknown"}
    task = Task(row["question"], row["answer"], row, "gym")
    (grade,) = grade_all([gym], [RewardInput(task, "2")])
    assert "fails on the row's own answer" in str(grade.fault)


def test_an_answer_that_never_finishes_times_out():
    reward = make_reward("reasoning_gym", seconds=0.3)
    metadata = example("countdown")["metadata"]
    (grade,) = grade_all([reward], [attempt("9**9**9**9", metadata=metadata)])
    assert grade.timed_out


def test_an_unknown_task_is_refused(gym):
    with pytest.raises(UserError, match="'nothing' not registered"):
        gym.check(attempt("", metadata={"source_dataset": "nothing"}).task, None)


def test_it_is_refused_without_a_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="`reasoning_gym` has no sandbox.*not installed"):
        make_reward("reasoning_gym")
    reward = make_reward("reasoning_gym", unsafe_no_sandbox=True)
    row = example("countdown")
    assert score(reward, row["answer"], metadata=row["metadata"]) == 1
