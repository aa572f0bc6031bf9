"""The reward for a question of multiple choice."""

import re
from typing import Any, Literal

from burnish.rewards.builtin.base import BuiltinReward
from burnish.rewards.maths.extraction import final_answer
from burnish.thinking import after_thinking
from burnish.types import Grade, Task

_LETTERS = "ABCDEFGHIJ"
_MARKER = re.compile(r"\\boxed\{|<answer>|####|\banswer\**(?: ?:| is\b:?)", re.IGNORECASE)
_LEADING = re.compile(
    r"(?:[\s*$(]|\\text\w*\{|[Oo]ption )*([A-J]|[a-j](?=\W*$))(?=[).:,*}$<\n]| because| since|$)"
    r"(?![\s).,*}]*(?:(?:or|and) )?\(?[A-J]\b(?! [a-z]))"
)
_LABEL = re.compile(r"^\W*([A-Ja-j])[).:] ", re.MULTILINE)
_NAMED = re.compile(r"(?<![\w'])(?!I\b(?![.)]|$)|A [a-z]{3})([A-J])(?![\w'])")
_PICKS = re.compile(r"\b(?:choose|pick|select|go with|option|choice|is)\b", re.IGNORECASE)
_REJECTS = re.compile(r"\b(?:not|never|wrong|incorrect|except|maybe|perhaps|out)\b|n't|\?", re.I)


class Choice(BuiltinReward):
    first: Literal[0, 1] | None = None
    """The number that stands for A, where references are numbers."""

    def check(self, task: Task) -> None:
        self._letter(task.answer)

    def __call__(self, response: str, answer: Any, finish: str, prompt_text: str) -> Grade:
        letter, text = self._letter(answer), after_thinking(response, prompt_text)
        chosen = None if text is None else _chosen(text.strip(), finish != "stop")
        return Grade(float(chosen == letter), extracted=chosen or "")

    def _letter(self, answer: Any) -> str:
        text = str(answer).strip(" ().").upper()
        if text.isdecimal() and self.first is None:
            raise ValueError(f"its answer is {text}: set the option `first` to A's number, 0 or 1")
        if text.isdecimal() and 0 <= int(text) - (self.first or 0) < len(_LETTERS):
            return _LETTERS[int(text) - (self.first or 0)]
        if len(text) != 1 or text not in _LETTERS:
            raise ValueError(f"its answer should be a letter from A to J, not {answer!r:.60}")
        return text


def _chosen(text: str, cut_off: bool) -> str | None:
    """The letter that opens the marked answer, or the response; or one that a sentence picks."""
    committed = final_answer(text, cut_off, numeric=False)
    *earlier, tail = _MARKER.split(text)
    if committed is None or re.fullmatch(r"(?:\W*[A-J]\W*,)+\W*[A-J]\W*", committed):
        return None
    if leading := _LEADING.match(tail):
        listed = {label.upper() for label in _LABEL.findall(tail.strip().partition("\n\n")[0])}
        return leading[1].upper() if len(listed) < 2 else None
    sentences = re.split(r"(?<=[.!])\s+|\n+", tail.strip())
    sentence = sentences[0 if earlier else -1]
    named = set(_NAMED.findall(sentence))
    picks = (earlier or _PICKS.search(sentence)) and not _REJECTS.search(sentence)
    return named.pop() if picks and len(named) == 1 else None
