"""`burnish grade`: runs a reward function on the responses in a file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from statistics import fmean

from burnish.chat.literals import is_blank
from burnish.config.fields import SourceConfig
from burnish.config.schema import Config
from burnish.data.columns import Column, value_at
from burnish.data.sources import DataSource, source_configs
from burnish.errors import UserError
from burnish.launch.inputs import check_choice_answers
from burnish.rewards.grading import Grader, check_failures
from burnish.rewards.reward_function import TaskSource, rewards_by_source
from burnish.runs.reward_inputs import read_group
from burnish.telemetry.console import excerpt, printable
from burnish.types import Grade, RewardInput, Task

_RESPONSE_COLUMNS = ("response", "completion", "solution_str")
_SAVED_COLUMNS = {"task", "reward_input", "graded_response"}
_MAX_GROUP_SIZE = 64
_GROUPS_PER_BATCH = 1024
_MAX_EXAMPLES = 3


def grade_file(config: Config, response_key: str | None, jsonl: bool) -> Iterator[str]:
    """Grade every response, and yield the text to print: JSON lines, or examples and a summary.

    If the error rate is over `grading.max_error_rate`, this raises after the last line.
    """
    if not config.has_rewards_for_all:
        raise UserError("There is no reward to try. Give one, as in reward=math.")
    names = [response_key] if response_key else _RESPONSE_COLUMNS
    configs = source_configs(config.data, "data.train")
    sources = [
        DataSource(entry, "data.train", False, names, env_columns=names) for entry in configs
    ]
    files = [_ResponseFile(source, response_key) for source in sources]
    task_sources = [source for file in files for source in file.task_sources()]
    rewards = rewards_by_source(task_sources, config.reward, {})
    inputs = (replace(x, max_steps=config.train.steps) for x in chain.from_iterable(files))
    grades: list[Grade] = []
    examples: dict[str, list[str]] = {"Rewarded": [], "Not rewarded": [], "Not graded": []}
    check_choice_answers(sources, [], config)
    with Grader(rewards, config.grading) as grader:
        for item, grade in _grade_in_batches(grader, inputs):
            grades.append(grade)
            if grade.reward is None:
                kind = "Not graded"
            else:
                kind = "Rewarded" if grade.reward > 0 else "Not rewarded"
            if len(examples[kind]) < _MAX_EXAMPLES:
                examples[kind].append(_format_example(item, grade))
            if jsonl:
                yield _format_json(grade)
    if not jsonl:
        for kind, texts in examples.items():
            yield from [printable("\n".join([f"{kind}:", *texts, ""]))] if texts else []
        yield printable(_format_summary(grades))
    check_failures(grades, config.grading, "Fix the reward function, and try again.")


@dataclass
class _SavedSource:
    """A `TaskSource` for one of a run's data sources, rebuilt from a saved rollout table."""

    name: str
    config: SourceConfig
    first: Task
    unanswered: Task | None

    def example_tasks(self) -> tuple[Task, Task | None]:
        return self.first, self.unanswered


class _ResponseFile:
    """The responses in a data source: one for each row, or for each episode of saved rollouts."""

    def __init__(self, source: DataSource, response_key: str | None) -> None:
        self._source, config = source, source.config
        names = [response_key] if response_key else _RESPONSE_COLUMNS
        self._column = _find_response_column(source, names)
        is_rollout_table = _SAVED_COLUMNS.issubset(source.row_format.columns.names)
        chosen = (response_key, config.prompt_key, config.answer_key, config.prompt_template)
        self._is_saved = is_rollout_table and not any(chosen)
        """Whether to grade the reward inputs that a rollout table saved.

        This is False for any other file, and if the user has chosen columns or a prompt template.
        """

    def __iter__(self) -> Iterator[RewardInput]:
        for rows in self._groups():
            if self._is_saved and rows[0].columns["reward_input"]:
                items = read_group([row.columns for row in rows], rows[0].origin)
                episodes = groupby(rows, lambda row: row.columns["sample"])
                for item, (_, own_rows) in zip(items, episodes, strict=True):
                    yield replace(item, task=replace(item.task, origin=next(own_rows).origin))
            else:  # A plain file, or an older rollout table that has no saved reward inputs.
                yield from (_make_reward_input(row, self._column) for row in rows)

    def _groups(self) -> Iterator[list[Task]]:
        """Yield the rows of each saved group together, and the rows of any other file alone."""
        rows: list[Task] = []
        for row in self._source:
            in_group = rows and self._is_saved and row.columns["group"] == rows[0].columns["group"]
            if rows and (not in_group or row.columns["task"]):
                yield rows
                rows = []
            rows.append(row)
        yield rows

    def task_sources(self) -> Sequence[TaskSource]:
        """Return the sources whose tasks the rewards are checked against."""
        if not self._is_saved:
            return [self._source]
        first: dict[str, Task] = {}
        unanswered: dict[str, Task] = {}
        for task in (item.task for item in self):
            first.setdefault(task.source, task)
            if task.answer is None:
                unanswered.setdefault(task.source, task)
        config = self._source.config
        return [_SavedSource(x, config, task, unanswered.get(x)) for x, task in first.items()]


def _find_response_column(source: DataSource, names: Sequence[str]) -> Column:
    columns = source.row_format.columns
    column = next(filter(None, (columns.find(name, "--response") for name in names)), None)
    if column is None:
        listed = ", ".join(columns.names)
        raise UserError(
            f"{source.name} has no column `{names[0]}`. Give --response one of: {listed}."
        )
    return column


def _make_reward_input(task: Task, column: Column) -> RewardInput:
    """Build the reward's input from a row.

    A rollout table also has each response's token ids and finish reason, which are passed on.
    """
    response, row = value_at(task.columns, column), task.columns
    if isinstance(response, list | dict):
        raise UserError(f"{task.origin}: `{'.'.join(column)}` should be text.")
    prompt_text = row.get("prompt_text") or task.prompt
    tokens = row.get("response_ids")
    return RewardInput(
        task,
        "" if not isinstance(response, str) and is_blank(response) else str(response),
        tuple(tokens) if isinstance(tokens, list) else (),
        "length" if row.get("finish") == "length" else "stop",
        prompt_text if isinstance(prompt_text, str) else "",
    )


def _grade_in_batches(
    grader: Grader, inputs: Iterable[RewardInput]
) -> Iterator[tuple[RewardInput, Grade]]:
    groups = _group_by_prompt(inputs)
    while batch_groups := list(islice(groups, _GROUPS_PER_BATCH)):
        keyed = {(g, n): a for g, group in enumerate(batch_groups) for n, a in enumerate(group)}
        with grader.batch(_MAX_GROUP_SIZE) as batch:
            for key, item in keyed.items():
                if item.finish != "error":  # Skip a failed episode, which the run did not grade.
                    batch.add(key, item)
            grades = batch.grades()
        yield from ((item, grades.get(key, Grade(None))) for key, item in keyed.items())


def _group_by_prompt(inputs: Iterable[RewardInput]) -> Iterator[list[RewardInput]]:
    """Group consecutive rows that share a prompt, for rewards that score a whole group."""
    for _, run in groupby(inputs, lambda item: (item.task.source, item.task.prompt)):
        while group := list(islice(run, _MAX_GROUP_SIZE)):
            yield group


def _format_json(grade: Grade) -> str:
    more = {"metrics": grade.metrics, "timed_out": grade.timed_out}
    error = {"error": grade.fault.message} if grade.fault else {}
    return json.dumps({"reward": grade.reward} | {k: v for k, v in more.items() if v} | error)


def _format_example(item: RewardInput, grade: Grade) -> str:
    answer, response = (
        " ".join(excerpt(str(text), 200).split()) for text in (item.task.answer, item.response)
    )
    reward = "none" if grade.reward is None else f"{grade.reward:g}"
    return f"  {item.task.origin}: reward {reward}, answer {answer}\n    {response}"


def _format_summary(grades: Sequence[Grade]) -> str:
    graded = [grade.reward for grade in grades if grade.reward is not None]
    rewarded, timeouts = sum(r > 0 for r in graded), sum(grade.timed_out for grade in grades)
    note = f" {timeouts} timed out." if timeouts else ""
    lines = [
        f"{len(grades)} response{'s' * (len(grades) != 1)}: {rewarded} rewarded, "
        f"{len(graded) - rewarded} not rewarded, {len(grades) - len(graded)} not graded.{note}"
    ]
    if graded:
        lines.append(f"Mean reward: {fmean(graded):.4g}")
    for name in dict.fromkeys(name for grade in grades for name in grade.metrics):
        lines.append(
            f"Mean {name}: {fmean(g.metrics[name] for g in grades if name in g.metrics):.4g}"
        )
    return "\n".join(lines)
