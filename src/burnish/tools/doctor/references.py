"""Checks a reward function against the dataset's own reference answers."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from burnish.data.sources import DataSource
from burnish.rewards.grading import Grader
from burnish.telemetry.console import shortened
from burnish.tools.doctor.checks import CheckResult
from burnish.types import Grade, RewardInput, Task

_MAX_TASKS = 32
_REFERENCE_COLUMN = "reference_response"
_SOLUTION_COLUMNS = (_REFERENCE_COLUMN, "canonical_solution", "solution", "code")
"""Columns that may hold a complete correct response."""
_ANSWER_TEMPLATES = (
    "@",
    "The answer is \\boxed{@}.",
    "#### @",
    "Answer: @",
    "Final answer: @",
    "<answer>@</answer>",
    "<think>So.</think>\n<answer>@</answer>",
    '"@"',
    "**@**",
    "[[@]]",
    "```\n@\n```",
    '{"answer": "@"}',
)
_NON_ANSWERS = ("I do not know.", "")


class _GradedPair(NamedTuple):
    """A correct response and a wrong one in the same format, with their grades."""

    responses: tuple[str, str]
    right: Grade
    wrong: Grade

    @property
    def passed(self) -> bool:
        right, wrong = self.right.reward, self.wrong.reward
        return right is not None and right > (0 if wrong is None else wrong)


def check_references(source: DataSource, grader: Grader) -> Iterator[CheckResult]:
    """Check that a reward accepts any text, and scores reference answers above wrong ones.

    Uses up to `_MAX_TASKS` evenly spaced tasks. The answer format that the reward expects is
    unknown, so a task passes if its reference wins in any one of `_ANSWER_TEMPLATES`.
    """
    rewards = grader.rewards[source.name]
    if not rewards:
        yield CheckResult("skipped", f"{source.name} has no `reward`.")
        return
    tasks = list(islice(source, 0, None, -(-len(source) // _MAX_TASKS)))
    reads_answers = any(
        reward.reads_answers(".".join(source.row_format.answer or ())) for reward in rewards
    )
    with_reference = [
        task
        for task in tasks
        if _response_pairs(task) and (reads_answers or task.columns.get(_REFERENCE_COLUMN))
    ]
    graded_pairs = [list(_grade_pairs(task, grader)) for task in with_reference]
    grades = [grade for task in tasks for grade in _grade_responses(task, _NON_ANSWERS, grader)]
    grades += [
        grade for pairs in graded_pairs for pair in pairs for grade in (pair.right, pair.wrong)
    ]

    if faults := [grade.fault for grade in grades if grade.fault]:
        finding = f"Grading failed on {len(faults)} of {len(grades)} texts. {faults[0].message}"
        yield CheckResult(
            "FAILED", f"{finding} A reward should return a number for any text, even an empty one."
        )
    elif not with_reference:
        found = f"The reward of {source.name} runs, but there is no reference answer to test it on."
        if len({grade.reward for grade in grades}) == 1 and not any(x.builtin for x in rewards):
            yield CheckResult(
                "warning", f"{found} It gave {grades[0].reward} to all the test responses."
            )
        else:
            yield CheckResult("skipped", found)
    elif failures := [
        (x, pairs[0])
        for x, pairs in zip(with_reference, graded_pairs, strict=True)
        if not pairs[-1].passed
    ]:
        task, ((right, wrong), *pair_grades) = failures[0]
        yield CheckResult(
            "FAILED" if len(failures) == len(with_reference) else "warning",
            f"On {len(failures)} of {len(with_reference)} tasks of {source.name}, the reference "
            f"earns no more than a wrong answer. On {task.origin}, {shortened(right, 80)!r} gets "
            f"{pair_grades[0].reward}, and {wrong!r} gets {pair_grades[1].reward}. "
            "Fix `reward` or `data.answer_key`. If the reward is correct but expects its own "
            f"format, put a correct response in a column `{_REFERENCE_COLUMN}`.",
        )
    else:
        found = f"On {len(with_reference)} tasks of {source.name}"
        yield CheckResult("ok", f"{found}, the reference earns more than a wrong answer.")


def _grade_pairs(task: Task, grader: Grader) -> Iterator[_GradedPair]:
    """Grade a task's response pairs, stopping after the first that passes or raises an error."""
    for pair in _response_pairs(task):
        yield (graded := _GradedPair(pair, *_grade_responses(task, pair, grader)))
        if graded.passed or graded.right.fault or graded.wrong.fault:
            return


def _grade_responses(task: Task, responses: Sequence[str], grader: Grader) -> list[Grade]:
    with grader.batch(len(responses)) as batch:
        for index, response in enumerate(responses):
            batch.add((0, index), RewardInput(task, response))
        return [grade for _, grade in sorted(batch.grades().items())]


def _response_pairs(task: Task) -> list[tuple[str, str]]:
    """Build (correct, wrong) responses: the row's full solutions, then each answer template."""
    solutions = [
        x
        for name in _SOLUTION_COLUMNS
        if isinstance(x := task.columns.get(name), str) and x.strip()
    ]
    answers = [task.answer, *task.answer[:1]] if isinstance(task.answer, list) else [task.answer]
    texts = [
        x if isinstance(x, str) else json.dumps(x, default=str) for x in answers if x is not None
    ]
    wrong = next((x for x in ("9876543", "-10201") if not any(t in x for t in texts)), "none")
    formatted = [
        (template.replace("@", x), template.replace("@", wrong))
        for x in texts
        for template in _ANSWER_TEMPLATES
    ]
    return [*((text, wrong) for text in solutions), *formatted]
