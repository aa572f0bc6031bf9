"""`RewardFunction`: calls a user's or built-in reward, and converts its result to grades."""

import asyncio
import inspect
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from burnish.config.entries import RewardConfig
from burnish.errors import UserError
from burnish.plugins.arguments import Signature, plain_name
from burnish.plugins.faults import fault_of
from burnish.plugins.finding import Given, find
from burnish.plugins.options import configure
from burnish.plugins.results import finite, numbers_in
from burnish.rewards.builtin import BUILTIN
from burnish.rewards.builtin.base import BuiltinReward
from burnish.rewards.conventions import detect_convention
from burnish.types import Fault, Grade, Metrics, RewardInput, Task

_ANSWER_NAMES = {"answer", "ground_truth", "ground_truths"}
_NOT_ANSWER_CHECKERS = ("regex", "json_schema", "format", "length", "reward_model", "judge")


class RewardFunction:
    """One configured reward. It passes the function the arguments that its signature names.

    An exception or an invalid return value becomes a `Grade` with a `fault`, and is never raised.
    """

    def __init__(self, config: RewardConfig, given: Given) -> None:
        self.config = config
        self.is_given = config.name in given
        """Whether it was passed as a Python object, so that a worker cannot import it by name."""
        self._where = f"The reward `{config.name}`"
        found = find(config.name, "reward", given, BUILTIN)
        self.function, self._options = configure(found, config.options, self._where)
        self._signature = Signature(self.function, self._where)
        self._signature.check_options(self._options)
        self.convention = detect_convention(self._signature.names)

    @property
    def builtin(self) -> BuiltinReward | None:
        return self.function if isinstance(self.function, BuiltinReward) else None

    def reads_answers(self, column: str) -> bool:
        """Return whether the reward checks responses against the reference answer in `column`."""
        if self.builtin:
            return self.config.name not in _NOT_ANSWER_CHECKERS
        return bool({*_ANSWER_NAMES, plain_name(column)} & {*self._signature.names})

    def check(self, task: Task, unanswered: Task | None) -> None:
        """Raise `UserError` before training if the function needs something that a source lacks.

        `task` is the source's first task, and `unanswered` is its first task without an answer.
        """
        arguments = self.convention.build_arguments([RewardInput(task, "")], {})
        self._signature.check([*arguments, *self._options], task.origin)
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
            result = self._signature.call(
                self.convention.build_arguments(inputs, logged) | self._options
            )
        except (Exception, SystemExit) as error:
            return self._exception_grades(error, inputs)
        if inspect.isawaitable(result):
            return self._await_result(result, inputs, logged)
        return self._to_grades(result, inputs, logged)

    def failed_grades(self, problem: str, inputs: Sequence[RewardInput]) -> list[Grade]:
        """Return a failed grade for each input. `problem` completes "the reward `f` ..."."""
        return [Grade(None, fault=Fault(f"{self._message_prefix(x)} {problem}.")) for x in inputs]

    async def _await_result(
        self, result: Awaitable[Any], inputs: Sequence[RewardInput], logged: Metrics
    ) -> list[Grade]:
        try:
            return self._to_grades(await result, inputs, logged)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return self._exception_grades(error, inputs)

    def _exception_grades(self, error: BaseException, inputs: Sequence[RewardInput]) -> list[Grade]:
        return [Grade(None, fault=fault_of(error, self._message_prefix(item))) for item in inputs]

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
        return [self._to_grade(*pair, logged) for pair in zip(results, inputs, strict=True)]

    def _to_grade(self, result: Any, item: RewardInput, logged: Metrics) -> Grade:
        """Convert one result: a number, None, or a dict of metrics with a `reward` or `score`."""
        if isinstance(result, Grade):
            return result
        entries = dict(result) if isinstance(result, Mapping) else {"reward": result}
        keys = ("reward", "score") if self.convention.is_native else ("score", "reward")
        key = next((key for key in keys if key in entries), None)
        if key is None:
            return self.failed_grades("returned a dict with no `reward` in it", [item])[0]
        value = entries.pop(key)
        reward = finite(value)
        if reward is None and value is not None:
            return self.failed_grades(
                f"returned {value!r:.60}, not a finite number or None", [item]
            )[0]
        return Grade(
            reward, numbers_in({**logged, **entries}), extracted=_extracted_answer(entries)
        )


def _extracted_answer(entries: Mapping[Any, Any]) -> str | None:
    """Return a result's `extracted` entry as text, for `Grade.extracted`.

    True only says that an answer was found, so it gives None, like a missing entry.
    """
    if (given := entries.get("extracted", True)) is True:
        return None
    return "" if given is None or given is False else str(given).strip()
