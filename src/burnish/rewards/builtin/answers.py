"""The `math`, `exact` and `regex` rewards, which compare a response with the reference answer."""

import re
import unicodedata
from typing import Any

from pydantic import field_validator

from burnish.chat.thinking import after_thinking
from burnish.rewards.builtin import BuiltinReward
from burnish.rewards.math.extraction import check_answer, is_right, normal_form
from burnish.types import Grade, Task


class Math(BuiltinReward):
    """The `math` reward: 1 if the final answer is mathematically equal to the reference."""

    score_range = (0, 1)

    def check(self, task: Task) -> None:
        is_right("", task.answer)

    def __call__(self, response: str, answer: Any, finish: str, prompt_text: str) -> Grade:
        right, given = check_answer(response, answer, finish, prompt_text)
        return Grade(float(right), extracted=normal_form(given) if given else "")


class Exact(BuiltinReward):
    """The `exact` reward: 1 if the complete response, after any thinking, equals the reference."""

    score_range = (0, 1)

    ignore_case: bool = False

    def __call__(self, response: str, answer: Any, finish: str, prompt_text: str) -> Grade:
        text = after_thinking(response, prompt_text)
        return _grade_exact(text if finish == "stop" else None, answer, self.ignore_case)


class Regex(BuiltinReward):
    """The `regex` reward: 1 if the response matches a pattern.

    If the pattern has a group named `answer`, that group's last match must equal the reference.
    """

    score_range = (0, 1)

    pattern: str | None = None
    """When null, the row's answer is the pattern."""
    full: bool = False
    """Whether the pattern must match the whole response."""
    ignore_case: bool = False

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        _compile(pattern or "")
        return pattern

    def check(self, task: Task) -> None:
        if task.answer is None and (not self.pattern or "(?P<answer>" in self.pattern):
            raise ValueError("it has no answer")
        _compile(self.pattern or str(task.answer))

    def __call__(self, response: str, prompt_text: str, answer: Any = None) -> Grade:
        if answer is None and not self.pattern:
            raise ValueError("the row has no answer to use as the pattern")
        pattern = _compile(self.pattern or str(answer), re.IGNORECASE * self.ignore_case)
        text = after_thinking(response, prompt_text)
        found = None if text is None else self._last_match(pattern, text)
        if "answer" not in pattern.groupindex:
            return Grade(float(found is not None))
        return _grade_exact(found and (found["answer"] or ""), answer, self.ignore_case)

    def _last_match(self, pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
        return pattern.fullmatch(text.strip()) if self.full else [None, *pattern.finditer(text)][-1]


def _grade_exact(text: str | None, answer: Any, ignore_case: bool) -> Grade:
    """Compare text with an answer, or with a list of accepted ones, collapsing whitespace."""
    if text is None:
        return Grade(0.0, extracted="")
    if answer is None or answer == []:
        raise ValueError("the row has no answer")
    answers = answer if isinstance(answer, list) else [answer]
    forms = [unicodedata.normalize("NFC", str(form)) for form in (text, *answers)]
    given, *right = (" ".join((x.casefold() if ignore_case else x).split()) for x in forms)
    return Grade(float(given in right), extracted=given)


def _compile(pattern: str, flags: int = 0) -> re.Pattern[str]:
    try:
        return re.compile(pattern, flags)
    except re.error as error:
        raise ValueError(f"is not a regular expression ({error})") from None
