"""Whether a reward bears any text, and prefers each task's own reference to a wrong answer."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from burnish.data.sources import DataSource
from burnish.rewards.grading import Grader
from burnish.telemetry.console import shortened
from burnish.tools.doctor.results import CheckResult
from burnish.types import Grade, RewardInput, Task

_TASKS = 32
_GIVEN = "reference_response"
_WRITTEN = (_GIVEN, "canonical_solution", "solution", "code")
"""Columns that may hold a whole right response."""
_FORMS = (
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
_UNHELPFUL = ("I do not know.", "")


class _Trial(NamedTuple):
    responses: tuple[str, str]
    """A right one, and a wrong one of its form."""
    right: Grade
    wrong: Grade

    @property
    def passed(self) -> bool:
        right, wrong = self.right.reward, self.wrong.reward
        return right is not None and right > (0 if wrong is None else wrong)


def check_references(source: DataSource, grader: Grader) -> Iterator[CheckResult]:
    rewards = grader.rewards[source.name]
    if not rewards:
        yield CheckResult("skipped", f"{source.name} has no `reward`.")
        return
    tasks = list(islice(source, 0, None, -(-len(source) // _TASKS)))
    reads = any(reward.reads_answers(".".join(source.shape.answer or ())) for reward in rewards)
    known = [task for task in tasks if _pairs(task) and (reads or task.columns.get(_GIVEN))]
    trials = [list(_trials(task, grader)) for task in known]
    grades = [grade for task in tasks for grade in _graded(task, _UNHELPFUL, grader)]
    grades += [grade for some in trials for trial in some for grade in (trial.right, trial.wrong)]

    if faults := [grade.fault for grade in grades if grade.fault]:
        finding = f"Grading failed on {len(faults)} of {len(grades)} texts. {faults[0].message}"
        yield CheckResult(
            "FAILED", f"{finding} It should give a number to any text, even an empty one."
        )
    elif not known:
        found = f"The reward of {source.name} runs, but has no reference to be held to."
        if len({grade.reward for grade in grades}) == 1 and not any(x.builtin for x in rewards):
            yield CheckResult(
                "warning", f"{found} It gave {grades[0].reward} to all that it was shown."
            )
        else:
            yield CheckResult("skipped", found)
    elif missed := [
        (x, some[0]) for x, some in zip(known, trials, strict=True) if not some[-1].passed
    ]:
        task, ((right, wrong), *given) = missed[0]
        yield CheckResult(
            "FAILED" if len(missed) == len(known) else "warning",
            f"On {len(missed)} of {len(known)} tasks of {source.name}, the reference earns no more "
            f"than a wrong answer. On {task.origin}, {shortened(right, 80)!r} gets "
            f"{given[0].reward}, and {wrong!r} gets {given[1].reward}. Mend `reward` or "
            "`data.answer_key`. If the reward is right, and wants a form of its own, put a right "
            f"response in a column `{_GIVEN}`.",
        )
    else:
        found = f"On {len(known)} tasks of {source.name}"
        yield CheckResult("ok", f"{found}, the reference earns more than a wrong answer.")


def _trials(task: Task, grader: Grader) -> Iterator[_Trial]:
    """Up to the first that passes, or breaks."""
    for pair in _pairs(task):
        yield (trial := _Trial(pair, *_graded(task, pair, grader)))
        if trial.passed or trial.right.fault or trial.wrong.fault:
            return


def _graded(task: Task, responses: Sequence[str], grader: Grader) -> list[Grade]:
    with grader.batch(len(responses)) as batch:
        for number, response in enumerate(responses):
            batch.add((0, number), RewardInput(task, response))
        return [grade for _, grade in sorted(batch.grades().items())]


def _pairs(task: Task) -> list[tuple[str, str]]:
    written = [x for name in _WRITTEN if isinstance(x := task.columns.get(name), str) and x.strip()]
    answers = [task.answer, *task.answer[:1]] if isinstance(task.answer, list) else [task.answer]
    texts = [
        x if isinstance(x, str) else json.dumps(x, default=str) for x in answers if x is not None
    ]
    wrong = next((x for x in ("9876543", "-10201") if not any(t in x for t in texts)), "none")
    formed = [(form.replace("@", x), form.replace("@", wrong)) for x in texts for form in _FORMS]
    return [*((text, wrong) for text in written), *formed]
