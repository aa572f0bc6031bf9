"""Chooses each data source's reward functions, and calls them as Burnish, verl or TRL would."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from burnish.chat.image_parts import image_arguments
from burnish.config.fields import RewardConfig, SourceConfig
from burnish.errors import UserError
from burnish.plugins.calling import Signature, describe_fault, to_argument_name
from burnish.plugins.finding import PassedObjects, find
from burnish.plugins.options import configure
from burnish.rewards.builtin import BUILTIN, BuiltinReward
from burnish.rewards.results import REWARD_KEYS, to_grade
from burnish.types import Fault, Grade, Message, Metrics, RewardInput, Task

_ANSWER_NAMES = {"answer", "ground_truth", "ground_truths"}
_VERL_COLUMNS = {"ground_truth": "answer", "data_source": "data_source", "extra_info": "extra_info"}
_NOT_ANSWER_CHECKERS = ("regex", "json_schema", "format", "length", "reward_model", "judge")


class RewardFunction:
    """One configured reward. It passes the function the arguments that its signature names.

    An exception or an invalid return value becomes a `Grade` with a `fault`, and is never raised.
    """

    def __init__(self, config: RewardConfig, given: PassedObjects) -> None:
        self.config = config
        self.is_given = config.name in given
        """Whether it was passed as a Python object, so that a worker cannot import it by name."""
        self._where = f"The reward `{config.name}`"
        found = find(config.name, "reward", given, BUILTIN)
        self.function, self._options = configure(found, config.options, self._where)
        self._signature = Signature(self.function, self._where)
        self._signature.check_options(self._options)
        self.convention = _detect_convention(self._signature.names)

    @property
    def builtin(self) -> BuiltinReward | None:
        return self.function if isinstance(self.function, BuiltinReward) else None

    def reads_answers(self, column: str) -> bool:
        """Return whether the reward checks responses against the reference answer in `column`."""
        if self.builtin:
            return self.config.name not in _NOT_ANSWER_CHECKERS
        return bool({*_ANSWER_NAMES, to_argument_name(column)} & {*self._signature.names})

    def check(self, task: Task, unanswered: Task | None) -> None:
        """Raise `UserError` before training if the function needs something that a source lacks.

        `task` is the source's first task, and `unanswered` is its first task without an answer.
        """
        self._signature.check([*self._arguments([RewardInput(task, "")], {})], task.origin)
        if unanswered and _ANSWER_NAMES.intersection(self._signature.required):
            raise UserError(
                f"{self._where} needs an answer, and {unanswered.origin} has none. Fill it in, or "
                "name its column in `data.answer_key`."
            )
        try:
            if self.builtin:
                self.builtin.check(task)
        except ValueError as error:
            raise UserError(f"{self._where} cannot judge {task.origin}: {error}.") from None

    def grade(self, inputs: Sequence[RewardInput]) -> list[Grade] | Awaitable[list[Grade]]:
        """Call the function once, for one grade per input. An async function gives an awaitable."""
        logged: Metrics = {}
        try:
            result = self._signature.call(self._arguments(inputs, logged))
        except (Exception, SystemExit) as error:
            return self._exception_grades(error, inputs)
        if inspect.isawaitable(result):
            return self._await_result(result, inputs, logged)
        return self._to_grades(result, inputs, logged)

    def failed_grades(self, problem: str, inputs: Sequence[RewardInput]) -> list[Grade]:
        """Return a failed grade for each input.

        `problem` is the end of the error message, which starts with "On ..., the reward `f`".
        """
        return [Grade(None, fault=Fault(f"{self._message_prefix(x)} {problem}.")) for x in inputs]

    def _arguments(self, inputs: Sequence[RewardInput], logged: Metrics) -> dict[str, Any]:
        internal = {"reward_input": inputs[0]} if self.builtin else {}
        arguments, options = self.convention.build_arguments(inputs, logged), self._options
        # An environment may give each episode of a group its own images.
        tasks = {item.task.images: item.task for item in inputs}
        decoded = {key: image_arguments(task, self._signature.names) for key, task in tasks.items()}
        for name in set[str]().union(*decoded.values()):
            values = [decoded[item.task.images].get(name) for item in inputs]
            arguments[name] = values if self.convention.batched else values[0]
        if self.convention.build_arguments is _verl_arguments and "extra_info" in options:
            options = options | {"extra_info": {**arguments["extra_info"], **options["extra_info"]}}
        return arguments | options | internal

    async def _await_result(
        self, result: Awaitable[Any], inputs: Sequence[RewardInput], logged: Metrics
    ) -> list[Grade]:
        try:
            return self._to_grades(await result, inputs, logged)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return self._exception_grades(error, inputs)

    def _exception_grades(self, error: BaseException, inputs: Sequence[RewardInput]) -> list[Grade]:
        return [
            Grade(None, fault=describe_fault(error, self._message_prefix(item))) for item in inputs
        ]

    def _message_prefix(self, item: RewardInput) -> str:
        return f"On {item.task.origin}, the reward `{self.config.name}`"

    def _to_grades(
        self, result: Any, inputs: Sequence[RewardInput], logged: Metrics
    ) -> list[Grade]:
        results = [result]
        if self.convention.batched:
            results = result.tolist() if hasattr(result, "tolist") else result
            if not isinstance(results, list | tuple) or len(results) != len(inputs):
                problem = f"returned {result!r:.60}, not a list of {len(inputs)} rewards"
                return self.failed_grades(problem, inputs)
        keys = REWARD_KEYS if self.convention.is_native else REWARD_KEYS[::-1]
        return [
            to_grade(result, self._message_prefix(item), item.turn_lengths, keys, logged)
            for result, item in zip(results, inputs, strict=True)
        ]


ArgumentBuilder = Callable[[Sequence[RewardInput], Metrics], dict[str, Any]]
"""Builds the keyword arguments that a reward function may take. It gets the inputs of one call, and
a dict that collects the metrics which the function logs."""


class Convention(NamedTuple):
    """A calling convention for reward functions: Burnish's own, verl's or TRL's."""

    build_arguments: ArgumentBuilder
    batched: bool = False
    """Whether a call takes a whole group, and returns a list."""
    abstains: bool = False
    """Whether a result of None means "not applicable", so that the other rewards still count."""

    @property
    def is_native(self) -> bool:
        return self.build_arguments is _native_arguments


def _detect_convention(arguments: Collection[str]) -> Convention:
    """Choose the calling convention from the names of a function's parameters."""
    if "solution_str" in arguments:
        return Convention(_verl_arguments)
    if "solution_strs" in arguments:
        return Convention(_verl_batch_arguments, batched=True)
    if "response" not in arguments and {"completions", "completion_ids"} & {*arguments}:
        return Convention(_trl_arguments, batched=True, abstains=True)
    return Convention(_native_arguments)


def columns_read(function: Any, options: Mapping[str, Any]) -> Collection[str] | None:
    """Return the names of the columns that a reward takes, or None if it may take any.

    `answer` stands for the answer's column. A built-in reward may be given as its class.
    """
    kind = function if isinstance(function, type) else type(function)
    if issubclass(kind, BuiltinReward):
        takes_answer = "answer" in inspect.signature(kind.__call__).parameters
        return [*kind.columns_for(options), *(["answer"] if takes_answer else [])]
    parameters = inspect.signature(function).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if {"solution_str", "solution_strs"} & parameters.keys():
        taken = [x for x in _VERL_COLUMNS if takes_any or {x, f"{x}s"} & parameters.keys()]
        return [_VERL_COLUMNS[name] for name in taken]
    return None if takes_any or "columns" in parameters else parameters.keys() - {"response"}


def _native_arguments(inputs: Sequence[RewardInput], _: Metrics) -> dict[str, Any]:
    (item,) = inputs
    task = item.task
    return {
        **task.columns,
        "columns": task.columns,
        "prompt": task.prompt,
        "prompt_text": item.prompt_text,
        "answer": task.answer,
        "response": item.response,
        "response_ids": list(item.response_ids),
        "turn_lengths": list(item.turn_lengths),
        "finish": item.finish,
        "conversation": _conversation(item),
    }


def _verl_arguments(inputs: Sequence[RewardInput], _: Metrics) -> dict[str, Any]:
    (item,) = inputs
    task = item.task
    return {
        "data_source": task.columns.get("data_source") or task.source,
        # In verl, a multi-turn response is the text of all its turns.
        "solution_str": "\n".join(message["content"] for message in _conversation(item)),
        "ground_truth": task.answer,
        "extra_info": task.columns.get("extra_info") or {},
    }


def _verl_batch_arguments(inputs: Sequence[RewardInput], logged: Metrics) -> dict[str, Any]:
    each = [_verl_arguments([item], logged) for item in inputs]
    return {f"{name}s": [arguments[name] for arguments in each] for name in each[0]}


def _trl_arguments(inputs: Sequence[RewardInput], logged: Metrics) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        logged[name] = value

    tasks = [item.task for item in inputs]
    as_chat = not isinstance(tasks[0].prompt, str)
    columns = [name for name in tasks[0].columns if name not in ("prompt", "completion")]
    return {
        "answer": [task.answer for task in tasks],
        **{name: [task.columns[name] for task in tasks] for name in columns},
        "prompts": [task.prompt for task in tasks],
        "completions": [_conversation(a) if as_chat else a.response for a in inputs],
        "completion_ids": [list(item.response_ids) for item in inputs],
        "trainer_state": SimpleNamespace(global_step=inputs[0].step, max_steps=inputs[0].max_steps),
        "log_metric": log_metric,
        "log_extra": lambda column, values: None,
    }


def _conversation(item: RewardInput) -> list[Message]:
    return [*item.history, item.message or {"role": "assistant", "content": item.response}]


class TaskSource(Protocol):
    """The part of a `DataSource` that is needed to choose and check its rewards."""

    name: str
    config: SourceConfig

    def example_tasks(self) -> tuple[Task, Task | None]:
        """Return the first task, and the first task with no answer, if any."""


def rewards_by_source(
    sources: Sequence[TaskSource],
    default: Sequence[RewardConfig],
    given: PassedObjects,
    held_out: Sequence[TaskSource] = (),
) -> dict[str, list[RewardFunction]]:
    """Return each source's reward functions by the source's name, checked against its tasks.

    A source without a `reward` of its own uses `default`. A held-out source uses the rewards of the
    training source with the same name.
    """
    functions: dict[str, RewardFunction] = {}
    chosen: dict[str, Sequence[RewardConfig]] = {}
    rewards: dict[str, list[RewardFunction]] = {}
    for source in (*sources, *held_out):
        own = source.config.reward
        if source in held_out and own is None and source.name not in chosen:
            own = _inherit_rewards(source, [chosen[trained.name] for trained in sources], default)
        if source.name not in chosen:
            chosen[source.name] = default if own is None else own
            if any(chosen[source.name].count(part) > 1 for part in chosen[source.name]):
                raise UserError("`reward` lists one entry twice. Give it once, with a `weight`.")
        elif own is not None and tuple(own) != tuple(chosen[source.name]):
            raise UserError(
                f"`data.val`: the source `{source.name}` has another reward than in `data.train`. "
                "Give it another `name`."
            )
        rewards[source.name] = []
        for part in chosen[source.name]:
            if (key := part.model_dump_json()) not in functions:
                functions[key] = RewardFunction(part, given)
            functions[key].check(*source.example_tasks())
            rewards[source.name].append(functions[key])
    return rewards


def _inherit_rewards(
    source: TaskSource, trained: list[Sequence[RewardConfig]], default: Sequence[RewardConfig]
) -> tuple[RewardConfig, ...]:
    """Choose the rewards for a held-out source that has no `reward` of its own.

    It gets `default` if a training source uses `default`. Otherwise all training sources must have
    the same rewards, and it gets those. If they differ, this raises `UserError`.
    """
    if default in trained or all(parts == trained[0] for parts in trained):
        return tuple(default if default in trained else trained[0])
    raise UserError(
        f"`data.val`: which reward judges `{source.name}`? Give it a `reward`, or the `name` of a "
        "source in `data.train`."
    )
