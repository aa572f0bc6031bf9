"""Whether a reward prefers each task's own reference to a wrong answer."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice

from burnish.data.sources import Source
from burnish.doctor.results import Result
from burnish.rewards.grading import Grader
from burnish.telemetry.console import shortened
from burnish.types import Attempt, Grade, Task

_TASKS = 32
_WRITTEN = ("reference_response", "canonical_solution", "solution", "code")
"""Columns that may hold a whole right response."""
_FORMS = (
    "{}",
    "The answer is \\boxed{{{}}}.",
    "#### {}",
    "Answer: {}",
    "<think>So.</think>\n<answer>{}</answer>",
)
_WRONG = ("I do not know.", "987654321")


def check_references(source: Source, grader: Grader) -> Iterator[Result]:
    tasks = list(islice(source, 0, None, -(-len(source) // _TASKS)))
    if not grader.rewards[source.name]:
        yield Result("skipped", f"{source.name} has no `reward`.")
        return
    tried = [_try(task, grader) for task in tasks]
    if faults := [g.fault for pairs in tried for _, *grades in pairs for g in grades if g.fault]:
        broken = sum(any(g.fault for _, *grades in pairs for g in grades) for pairs in tried)
        finding = f"Grading failed on {broken} of {len(tasks)} tasks. {faults[0].message}"
        yield Result("FAILED", f"{finding} Mend it: it should give a number to any text.")
        return
    known = [(task, pairs) for task, pairs in zip(tasks, tried, strict=True) if _rights(task)]
    if not known or not any(r.reads_references for r in grader.rewards[source.name]):
        given = {grade.reward for pairs in tried for _, *grades in pairs for grade in grades}
        found = f"The reward of {source.name} runs, but has no reference to be held to."
        if len(given) == 1 and not any(reward.builtin for reward in grader.rewards[source.name]):
            yield Result("warning", f"{found} It gave {given.pop()} to all that it was shown.")
        else:
            yield Result("skipped", found)
        return
    missed = [(task, pairs) for task, pairs in known if not _prefers(*pairs[-1][1:])]
    if not missed:
        text = (
            f"On {len(known)} tasks of {source.name}, the reference earns more than a wrong answer."
        )
        yield Result("ok", text)
        return
    task, ((response, right, wrong), *_) = missed[0]
    yield Result(
        "FAILED" if len(missed) == len(known) else "warning",
        f"On {len(missed)} of {len(known)} tasks of {source.name}, the reference earns no more "
        f"than a wrong answer. On {task.origin}, {shortened(response, 80)!r} gets {right.reward}, "
        f"and {_WRONG[1]!r} gets {wrong.reward}. Mend `reward` or `data.answer_key`. If the reward "
        f"wants a form of its own, put a right response in a column `{_WRITTEN[0]}`.",
    )


def _try(task: Task, grader: Grader) -> list[tuple[str, Grade, Grade]]:
    """Right responses with their grades and a wrong one's, up to the first that is preferred."""
    found = []
    for right, wrong in _rights(task) or [_WRONG]:
        with grader.batch(2) as batch:
            for number, response in enumerate((right, wrong)):
                batch.add((0, number), Attempt(task, response))
            grades = batch.grades()
        found.append((right, grades[0, 0], grades[0, 1]))
        if _prefers(*found[-1][1:]) or any(grade.fault for grade in grades.values()):
            break
    return found


def _rights(task: Task) -> Sequence[tuple[str, str]]:
    """Each with a wrong one of its form."""
    written = [x for name in _WRITTEN if isinstance(x := task.columns.get(name), str) and x.strip()]
    answers = [task.answer, *task.answer[:1]] if isinstance(task.answer, list) else [task.answer]
    texts = [
        x if isinstance(x, str) else json.dumps(x, default=str) for x in answers if x is not None
    ]
    formed = [(form.format(text), form.format(_WRONG[1])) for text in texts for form in _FORMS]
    return [*((text, _WRONG[1]) for text in written), *formed]


def _prefers(right: Grade, wrong: Grade) -> bool:
    return right.reward is not None and right.reward > (0 if wrong.reward is None else wrong.reward)
