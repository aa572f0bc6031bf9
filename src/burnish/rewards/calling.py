"""One reward function: giving it what it names, and making sense of what it returns."""

import copy
import inspect
import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, SupportsFloat

from burnish.errors import UserError, did_you_mean, first_line
from burnish.rewards.finding import RewardFunction
from burnish.types import Grade, Task, Trajectory

_OFFERED = ("response", "response_ids", "finish", "prompt", "prompt_text", "answer")


@dataclass(frozen=True)
class Reward:
    name: str
    function: RewardFunction
    weight: float = 1.0

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        try:
            return list(inspect.signature(self.function).parameters.values())
        except ValueError:
            raise UserError(
                f"The reward `{self.name}` does not name its arguments. Wrap it in a function "
                "that takes `response`."
            ) from None

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse, before any work, a function that asks for what these tasks do not have."""
        offered = {*_OFFERED, *tasks[0].columns}
        required = [
            p
            for p in self._parameters
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        for parameter in required:
            if parameter.name not in offered:
                raise UserError(
                    f"The reward `{self.name}` takes `{parameter.name}`, which is not a column of "
                    f"{tasks[0].origin}. {did_you_mean(parameter.name, offered)}"
                )
            if parameter.name == "answer" and (bare := [t for t in tasks if t.answer is None]):
                raise UserError(
                    f"The reward `{self.name}` needs an answer, and {bare[0].origin} has none. "
                    "Fill it in, or name its column in `data.answer_key`."
                )

    def call(self, task: Task, trajectory: Trajectory) -> Any:
        """What the function returns, which may be awaitable. It gets copies, free to change."""
        ours = (
            trajectory.text,
            list(trajectory.response_ids),
            trajectory.finish,
            task.prompt,
            trajectory.prompt_text,
            task.answer,
        )
        offered = {**task.columns, **dict(zip(_OFFERED, ours, strict=True))}
        named = [p for p in self._parameters if p.name in offered]
        if not any(p.kind is p.VAR_KEYWORD for p in self._parameters):
            offered = {p.name: offered[p.name] for p in named}
        offered = copy.deepcopy(offered)
        leading = [offered.pop(p.name) for p in named if p.kind is p.POSITIONAL_ONLY]
        return self.function(*leading, **offered)

    def interpret(self, result: Any, task: Task) -> Grade:
        """A number, a dict with `reward` and metrics, None, or the exception that was raised."""
        if isinstance(result, BaseException):
            frames = traceback.extract_tb(result.__traceback__)
            own = getattr(getattr(self.function, "__code__", None), "co_filename", None)
            frame = next((f for f in reversed(frames) if f.filename == own), frames[-1])
            raised = f"raised {type(result).__name__}: {first_line(result)}"
            return self._broken(f"{raised} (at {frame.filename}:{frame.lineno})", task)
        entries = dict(result) if isinstance(result, Mapping) else {"reward": result}
        if "reward" not in entries:
            return self._broken("returned a dict with no `reward` in it", task)
        value = entries.pop("reward")
        reward = _finite(value)
        if reward is None and value is not None:
            return self._broken(f"returned {value!r:.60}, not a finite number or None", task)
        numbers = {str(name): _finite(entry) for name, entry in entries.items()}
        return Grade(reward, {name: n for name, n in numbers.items() if n is not None})

    def _broken(self, what: str, task: Task) -> Grade:
        return Grade(None, {}, error=f"On {task.origin}, the reward `{self.name}` {what}.")


def _finite(value: Any) -> float | None:
    try:
        number = float(value) if isinstance(value, SupportsFloat) else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):  # arrays, tensors, huge integers
        return None
    return number if math.isfinite(number) else None
