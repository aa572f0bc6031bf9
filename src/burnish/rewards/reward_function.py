"""One reward function: giving it what it names, and making sense of what it returns."""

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
from burnish.rewards.conventions import convention_of
from burnish.types import Fault, Grade, Metrics, RewardInput, Task

_ANSWER_NAMES = {"answer", "ground_truth", "ground_truths"}
_OF_FORM_ALONE = ("regex", "json_schema", "format", "length", "reward_model", "judge")


class RewardFunction:
    def __init__(self, config: RewardConfig, given: Given) -> None:
        self.config = config
        self.is_given = config.name in given
        """Whether it came as an object, so that a worker cannot find it by name."""
        self._where = f"The reward `{config.name}`"
        found = find(config.name, "reward", given, BUILTIN)
        self.function, self._options = configure(found, config.options, self._where)
        self._signature = Signature(self.function, self._where)
        self._signature.check_options(self._options)
        self.convention = convention_of(self._signature.names)

    @property
    def builtin(self) -> BuiltinReward | None:
        return self.function if isinstance(self.function, BuiltinReward) else None

    def reads_answers(self, column: str) -> bool:
        """Whether it holds a response to the task's answer, which is in `column`."""
        if self.builtin:
            return self.config.name not in _OF_FORM_ALONE
        return bool({*_ANSWER_NAMES, plain_name(column)} & {*self._signature.names})

    def check(self, task: Task, unanswered: Task | None) -> None:
        """Refuse, before any work, a function that asks for what a source's tasks do not have."""
        offered = self.convention.offer([RewardInput(task, "")], {})
        self._signature.check([*offered, *self._options], task.origin)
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

    def grade(self, attempts: Sequence[RewardInput]) -> list[Grade] | Awaitable[list[Grade]]:
        """One call. If the function returns something to await, so does this."""
        logged: Metrics = {}
        try:
            result = self._signature.call(self.convention.offer(attempts, logged) | self._options)
        except (Exception, SystemExit) as error:
            return self._raised(error, attempts)
        if inspect.isawaitable(result):
            return self._awaited(result, attempts, logged)
        return self._interpret(result, attempts, logged)

    def broken(self, what: str, attempts: Sequence[RewardInput]) -> list[Grade]:
        return [Grade(None, fault=Fault(f"{self._on(a)} {what}.")) for a in attempts]

    async def _awaited(
        self, result: Awaitable[Any], attempts: Sequence[RewardInput], logged: Metrics
    ) -> list[Grade]:
        try:
            return self._interpret(await result, attempts, logged)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return self._raised(error, attempts)

    def _raised(self, error: BaseException, attempts: Sequence[RewardInput]) -> list[Grade]:
        return [Grade(None, fault=fault_of(error, self._on(attempt))) for attempt in attempts]

    def _on(self, attempt: RewardInput) -> str:
        return f"On {attempt.task.origin}, the reward `{self.config.name}`"

    def _interpret(
        self, result: Any, attempts: Sequence[RewardInput], logged: Metrics
    ) -> list[Grade]:
        results = [result]
        if self.convention.batched:
            results = result.tolist() if hasattr(result, "tolist") else result
            if not isinstance(results, list | tuple) or len(results) != len(attempts):
                what = f"returned {result!r:.60}, not a list of {len(attempts)} rewards"
                return self.broken(what, attempts)
        return [self._read(*pair, logged) for pair in zip(results, attempts, strict=True)]

    def _read(self, result: Any, attempt: RewardInput, logged: Metrics) -> Grade:
        """A number, None, or a dict with one of those and metrics. verl calls it `score`."""
        if isinstance(result, Grade):
            return result
        entries = dict(result) if isinstance(result, Mapping) else {"reward": result}
        keys = ("reward", "score") if self.convention.is_ours else ("score", "reward")
        key = next((key for key in keys if key in entries), None)
        if key is None:
            return self.broken("returned a dict with no `reward` in it", [attempt])[0]
        value = entries.pop(key)
        reward = finite(value)
        if reward is None and value is not None:
            return self.broken(f"returned {value!r:.60}, not a finite number or None", [attempt])[0]
        return Grade(reward, numbers_in({**logged, **entries}), extracted=_extracted(entries))


def _extracted(entries: Mapping[Any, Any]) -> str | None:
    """True says only that there was an answer."""
    if (given := entries.get("extracted", True)) is True:
        return None
    return "" if given is None or given is False else str(given).strip()
