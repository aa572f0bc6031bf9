"""`burnish grade`: a reward, tried on responses from a file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from statistics import fmean

from burnish.config.schema import Config
from burnish.data.columns import Column, value_at
from burnish.data.prompts import is_blank
from burnish.data.sources import DataSource, source_configs
from burnish.errors import UserError
from burnish.rewards.grading import Grader
from burnish.rewards.outcomes import check_failures
from burnish.rewards.sources import rewards_by_source
from burnish.telemetry.console import printable, shortened
from burnish.types import Grade, RewardInput, Task

_RESPONSES = ("response", "completion", "solution_str")
_LARGEST_GROUP = 64
_GROUPS_AT_ONCE = 1024
_EXAMPLES = 3


def grade_file(config: Config, response_key: str | None, jsonl: bool) -> Iterator[str]:
    """What to print. Too many failures are an error, once it has all been given."""
    if not config.reward:
        raise UserError("There is no reward to try. Give one, as in reward=math.")
    names = [response_key] if response_key else _RESPONSES
    configs = source_configs(config.data, "data.train")
    sources = [DataSource(entry, "data.train", False, anchors=names) for entry in configs]
    columns = [_response_column(source, names) for source in sources]
    attempts = (_attempt(t, c) for s, c in zip(sources, columns, strict=True) for t in s)
    grades: list[Grade] = []
    examples: dict[str, list[str]] = {"Rewarded": [], "Not rewarded": [], "Not judged": []}
    with Grader(rewards_by_source(sources, config.reward, {}), config.grading) as grader:
        for attempt, grade in _graded(grader, attempts):
            grades.append(grade)
            kind = (
                "Not judged"
                if grade.reward is None
                else "Rewarded"
                if grade.reward > 0
                else "Not rewarded"
            )
            if len(examples[kind]) < _EXAMPLES:
                examples[kind].append(_example(attempt, grade))
            if jsonl:
                yield _as_json(grade)
    if not jsonl:
        for kind, some in examples.items():
            yield from [printable("\n".join([f"{kind}:", *some, ""]))] if some else []
        yield printable(_summary(grades))
    check_failures(grades, config.grading.max_error_rate, "Mend it, and try again.")


def _response_column(source: DataSource, names: Sequence[str]) -> Column:
    column = next(filter(None, (source.shape.find(name, "--response") for name in names)), None)
    if column is None:
        listed = ", ".join(source.samples()[0].columns)
        raise UserError(
            f"{source.name} has no column `{names[0]}`. Give --response one of: {listed}."
        )
    return column


def _attempt(task: Task, column: Column) -> RewardInput:
    """A run's table of rollouts also says how each response ended, and has its tokens."""
    response, row = value_at(task.columns, column), task.columns
    if isinstance(response, list | dict):
        raise UserError(f"{task.origin}: `{'.'.join(column)}` should be text.")
    seen = row.get("prompt_text") or task.prompt
    tokens = row.get("response_ids")
    return RewardInput(
        task,
        "" if not isinstance(response, str) and is_blank(response) else str(response),
        tuple(tokens) if isinstance(tokens, list) else (),
        "length" if row.get("finish") == "length" else "stop",
        seen if isinstance(seen, str) else "",
    )


def _graded(grader: Grader, attempts: Iterable[RewardInput]) -> Iterator[tuple[RewardInput, Grade]]:
    groups = _groups(attempts)
    while some := list(islice(groups, _GROUPS_AT_ONCE)):
        keyed = {(g, n): a for g, group in enumerate(some) for n, a in enumerate(group)}
        with grader.batch(_LARGEST_GROUP) as batch:
            for key, attempt in keyed.items():
                batch.add(key, attempt)
            grades = batch.grades()
        yield from ((attempt, grades[key]) for key, attempt in keyed.items())


def _groups(attempts: Iterable[RewardInput]) -> Iterator[list[RewardInput]]:
    """Neighbours with one prompt, for a reward that takes a group."""
    for _, run in groupby(attempts, lambda attempt: (attempt.task.source, attempt.task.prompt)):
        while group := list(islice(run, _LARGEST_GROUP)):
            yield group


def _as_json(grade: Grade) -> str:
    more = {"metrics": grade.metrics, "timed_out": grade.timed_out}
    error = {"error": grade.fault.message} if grade.fault else {}
    return json.dumps({"reward": grade.reward} | {k: v for k, v in more.items() if v} | error)


def _example(attempt: RewardInput, grade: Grade) -> str:
    answer, response = (
        shortened(" ".join(str(text).split()), 200)
        for text in (attempt.task.answer, attempt.response)
    )
    reward = "none" if grade.reward is None else f"{grade.reward:g}"
    return f"  {attempt.task.origin}: reward {reward}, answer {answer}\n    {response}"


def _summary(grades: Sequence[Grade]) -> str:
    judged = [grade.reward for grade in grades if grade.reward is not None]
    rewarded, late = sum(r > 0 for r in judged), sum(grade.timed_out for grade in grades)
    lines = [
        f"{len(grades)} responses: {rewarded} rewarded, {len(judged) - rewarded} not rewarded, "
        f"{len(grades) - len(judged)} not judged.{f' {late} ran out of time.' if late else ''}"
    ]
    if judged:
        lines.append(f"Mean reward: {fmean(judged):.4g}")
    for name in dict.fromkeys(name for grade in grades for name in grade.metrics):
        lines.append(
            f"Mean {name}: {fmean(g.metrics[name] for g in grades if name in g.metrics):.4g}"
        )
    return "\n".join(lines)
