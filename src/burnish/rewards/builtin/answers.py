"""Rewards that hold a response's answer to the reference."""

import re
import unicodedata
from typing import Any, Literal

from pydantic import field_validator

from burnish.rewards.builtin.base import BuiltinReward
from burnish.rewards.maths.comparing import same_answer
from burnish.rewards.maths.extraction import final_answer
from burnish.rewards.maths.verdict import is_right
from burnish.thinking import after_thinking
from burnish.types import Task

_LETTERS = "ABCDEFGHIJ"
_NAMED_LETTER = re.compile(r"(?<![\w'])(?!I\b(?![.)]|$)|A [a-z]{3})([A-J])(?![\w'])")
_PICKS = re.compile(r"\b(?:choose|pick|select|go with|option|choice)\b", re.IGNORECASE)
_REJECTS = re.compile(r"\b(?:not|never|wrong|incorrect|except|maybe|perhaps|out)\b|n't|\?", re.I)


class Math(BuiltinReward):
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


class Choice(BuiltinReward):
    first: Literal[0, 1] | None = None
    """The number that stands for A, where references are numbers."""

    def check(self, task: Task) -> None:
        self._letter(task.answer)

    def __call__(self, response: str, answer: Any, finish: str, prompt_text: str) -> bool:
        letter, text = self._letter(answer), after_thinking(response, prompt_text)
        if not text:
            return False
        given = final_answer(text, finish != "stop", numeric=False)
        if given is None:
            return False
        if same_answer(given.upper() if len(given) == 1 else given, letter):
            return True
        picked = _PICKS.search(given) and not _REJECTS.search(given)
        return bool(picked) and set(_NAMED_LETTER.findall(given)) == {letter}

    def _letter(self, answer: Any) -> str:
        text = str(answer).strip(" ().").upper()
        if text.isdecimal() and self.first is None:
            raise ValueError(f"its answer is {text}: set the option `first` to A's number, 0 or 1")
        if text.isdecimal() and 0 <= int(text) - (self.first or 0) < len(_LETTERS):
            return _LETTERS[int(text) - (self.first or 0)]
        if len(text) != 1 or text not in _LETTERS:
            raise ValueError(f"its answer should be a letter from A to J, not {answer!r:.60}")
        return text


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
