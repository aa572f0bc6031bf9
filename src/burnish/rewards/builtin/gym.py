"""The reward for reasoning-gym's tasks, which runs that library's scorers in the sandbox."""

import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from burnish.chat.thinking import after_thinking
from burnish.config.fields import Seconds
from burnish.errors import import_extra
from burnish.plugins.awaiting import pause_timeout
from burnish.plugins.options import Sandboxed
from burnish.rewards.builtin import BuiltinReward
from burnish.sandbox.forkserver import (
    CallAborted,
    CallFailed,
    ForkServer,
    StartupError,
    fork_server,
)
from burnish.types import Grade, Task

_FUNCTIONS = "a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|[Aa]bs|pi|Rational"
_MATH_TOKEN = re.compile(
    rf"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|(?:{_FUNCTIONS}|[A-Za-z])\b|[-+*/%^!(),\s]", re.ASCII
)
_GRID_TOKEN = re.compile(r"""[A-Z_\d\s,'"()[\]]""", re.ASCII)
_ANSWER_TOKENS = {
    **dict.fromkeys(("countdown", "puzzle24", "polynomial_multiplication"), _MATH_TOKEN),
    **dict.fromkeys(("simple_integration", "intermediate_integration"), _MATH_TOKEN),
    **dict.fromkeys(("binary_matrix", "spiral_matrix"), _GRID_TOKEN),
    **dict.fromkeys(("n_queens", "string_insertion"), _GRID_TOKEN),
}
"""For each task whose scorer evaluates the answer as Python, a pattern of the tokens that an answer
may contain. It keeps an answer from naming an attribute, a built-in, a scorer's variable, or a
SymPy function that solves the task."""
_INVALID_ANSWER = "?"


class ReasoningGym(Sandboxed, BuiltinReward):
    """The `reasoning_gym` reward: 1 if the task's scorer gives the answer a full score."""

    score_range = (0, 1)
    column_names: ClassVar[tuple[str, ...]] = ("answer", "metadata")

    partial: bool = False
    """Whether to give partial credit. It is off by default, because many scorers give some credit
    to any text that contains the answer."""
    seconds: Seconds = 30.0
    packages: Literal[True] = True

    def check(self, task: Task) -> None:
        name = _task_name(task.columns)
        import_extra("reasoning_gym", "reasoning-gym", "The reward `reasoning_gym`")
        self._server_for(name)

    def __call__(
        self, response: str, finish: str, prompt_text: str, columns: Mapping[str, Any]
    ) -> Grade:
        name = _task_name(columns)
        text = after_thinking(response, prompt_text) or ""
        tagged = re.fullmatch(r"(.*?)</answer>.*", text.rpartition("<answer>")[2], re.DOTALL)
        given = (tagged[1] if tagged else text if finish == "stop" else "").strip()
        try:
            score = self._score(name, given, columns) if given else 0.0
        except TimeoutError:
            return Grade(0.0, timed_out=True, extracted=given)
        reward = score if self.partial else float(score >= 1)
        return Grade(reward, {"gym_score": score}, extracted=given)

    def _score(self, name: str, given: str, columns: Mapping[str, Any]) -> float:
        """Return the library's score, or 0 if the answer made the scorer raise or exit."""
        if (tokens := _ANSWER_TOKENS.get(name)) and tokens.sub("", given):
            given = _INVALID_ANSWER
        try:
            score = self._server_for(name).call(name, given, dict(columns))
        except CallAborted:
            return 0.0
        except CallFailed:
            self._check_reference(name, columns)
            return 0.0
        if not isinstance(score, float) or not math.isfinite(score):
            raise ValueError(f"the scorer of `{name}` returned {score!r:.60}, not a finite number")
        return score

    def _check_reference(self, name: str, columns: Mapping[str, Any]) -> None:
        """Raise `ValueError` if the scorer also fails on the row's reference answer.

        The row, and not the response, is then the cause of the failure.
        """
        try:
            self._server_for(name).call(name, columns.get("answer"), dict(columns))
        except (CallAborted, CallFailed) as error:
            raise ValueError(
                f"the scorer of `{name}` fails on the row's own answer ({error}). "
                "Check the row's `answer` and `metadata`"
            ) from None

    def _server_for(self, name: str) -> ForkServer:
        with pause_timeout():
            server = fork_server(self.sandbox, "gym")
            try:
                server.prepare(name)
            except StartupError as error:
                raise ValueError(
                    f"reasoning-gym's scorer for `{name}` did not load in the sandbox ({error}). "
                    "Check the task's name, that reasoning-gym is installed in site-packages, and "
                    "the option `memory_mb`"
                ) from None
        return server


def _task_name(columns: Mapping[str, Any]) -> str:
    metadata = columns.get("metadata")
    if not isinstance(metadata, dict) or not str(metadata.get("source_dataset", "")).isidentifier():
        raise ValueError("it has no `metadata.source_dataset`. Use data such as gym:countdown")
    return metadata["source_dataset"]
