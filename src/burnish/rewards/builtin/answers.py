"""Rewards that hold a response's answer to the reference."""

import re
import unicodedata
from typing import Any

from pydantic import field_validator

from burnish.rewards.builtin.base import BuiltinReward
from burnish.rewards.maths.verdict import is_right
from burnish.thinking import after_thinking
from burnish.types import Task


class Math(BuiltinReward):
    def check(self, task: Task) -> None:
        is_right("", task.answer)

    def __call__(self, response: str, answer: Any, finish: str, prompt_text: str) -> bool:
        return is_right(response, answer, finish, prompt_text)


class Exact(BuiltinReward):
    ignore_case: bool = False

    def __call__(self, response: str, answer: Any, finish: str, prompt_text: str) -> bool:
        text = after_thinking(response, prompt_text)
        return finish == "stop" and text is not None and _matches(text, answer, self.ignore_case)


class Regex(BuiltinReward):
    pattern: str | None = None
    """When null, the row's answer is the pattern."""
    full: bool = False
    ignore_case: bool = False

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        _compile(pattern or "")
        return pattern

    def check(self, task: Task) -> None:
        if task.answer is None and (self.pattern is None or "(?P<answer>" in self.pattern):
            raise ValueError("it has no answer")
        _compile(self.pattern or str(task.answer))

    def __call__(self, response: str, prompt_text: str, answer: Any = None) -> bool:
        if answer is None and self.pattern is None:
            raise ValueError("the row has no answer to use as the pattern")
        pattern = _compile(self.pattern or str(answer), re.IGNORECASE * self.ignore_case)
        text = after_thinking(response, prompt_text)
        if text is None:
            return False
        found = [pattern.fullmatch(text.strip())] if self.full else list(pattern.finditer(text))
        if not found or found[-1] is None:
            return False
        if "answer" not in pattern.groupindex:
            return True
        return _matches(found[-1]["answer"] or "", answer, self.ignore_case)


def _matches(text: str, answer: Any, ignore_case: bool) -> bool:
    """A list holds several right answers. Runs of white space are all alike."""
    if answer is None or answer == []:
        raise ValueError("the row has no answer")
    answers = answer if isinstance(answer, list) else [answer]
    forms = [unicodedata.normalize("NFC", str(form)) for form in (text, *answers)]
    given, *right = (" ".join((x.casefold() if ignore_case else x).split()) for x in forms)
    return given in right


def _compile(pattern: str, flags: int = 0) -> re.Pattern[str]:
    try:
        return re.compile(pattern, flags)
    except re.error as error:
        raise ValueError(f"is not a regular expression ({error})") from None
