"""The `choice` reward, for multiple-choice questions."""

import re
from typing import Any, Literal

from burnish.chat.choices import MultipleChoiceTask, whole_number
from burnish.chat.thinking import after_thinking
from burnish.rewards.builtin import BuiltinReward
from burnish.rewards.math.extraction import ANSWER_MARKERS, committed_answer, find_claims
from burnish.rewards.math.latex import normalize_symbols
from burnish.types import Grade, RewardInput, Task

_LETTERS = "ABCDEFGHIJ"
# A short form counts only if it opens a sentence: "Answer C", "Ans. (C)", "Correct option - C".
_SHORT_MARKER = (
    r"(?:^|(?<=[.!] ))[*# ]{0,8}(?:(?:so|thus|hence|therefore|the|my|final|correct),? ){0,3}"
    r"(?:ans(?:wer)?|(?:correct|final) (?:option|choice))\b[ *.:=>\u2014\u2192-]*+"
    r"(?=(?:option )?[(\[]?(?:[a-j](?:[^\w\n]*$| because| since)|(?-i:[A-J])[).:\]].*\Z))"
)
_MARKER = re.compile(f"{_SHORT_MARKER}|{ANSWER_MARKERS}", re.IGNORECASE | re.MULTILINE)
_LEADING = re.compile(
    r"(?:[\s*$({\[:'\"]|\\(?:text|math)\w*\{|[Oo]ption )*([A-J]|[a-j](?=[^\w\n]*(?:\n|$)))"
    r"(?=[).:,*}$<\]\n\"]|'\B| because| since|$)"
    r"(?![\s).,*}'\"]*(?:(?:or|and) )?[('\"]?[A-J]\b(?! [a-z]))"
)
_LABEL = re.compile(r"^[^\w\n]*([A-Ja-j])(?:[).:] |[^\w\n]*$)", re.MULTILINE)
_NAMED = re.compile(r"(?<![\w'])(?!I\b(?![.)]|$)|A [a-z]{3})([A-J])(?![\w'])")
# The letter must be next to the words that pick it, so "is vitamin B" picks nothing.
_PICKS = re.compile(
    r"\b(?:choose|pick|select|go with|is|be|matches|corresponds to|so|thus|hence|therefore)"
    r"\W+(?:(?:option|choice|answer)\W+)?(?-i:[A-J])\b"
    r"|\b(?-i:[A-J])\W+is (?:the )?(?:correct|right|best|answer)"
    r"|\banswer(?: is\b|\W?:)|^\W*(?:option|choice)\W+[A-J]\W*$",
    re.IGNORECASE,
)
_REJECTS = re.compile(
    r"\b(?:not|cannot|never|wrong(?:ly)?|incorrect|except|maybe|perhaps|might|could|out)\b|n't|\?",
    re.I,
)
_TURNS_OUT = re.compile(r"\b(?:turn|work|come|came)\w* out to be (?=\W*(?:option )?[A-J]\b)")
"""Matches the phrase before the letter in "turns out to be B". It is removed before `_REJECTS` is
applied, which would read its "out" as a rejection, as in "rule out"."""


class Choice(BuiltinReward):
    """The `choice` reward: 1 if the response picks the reference's letter, from A to J."""

    score_range = (0, 1)

    first: Literal[0, 1] | None = None
    """The number that means option A (0 or 1), if the reference answers are numbers. It is not
    needed for a `MultipleChoiceTask`, which already has its answer's letter."""

    def check(self, task: Task) -> None:
        self._reference_letter(task, task.answer)

    def __call__(
        self, response: str, answer: Any, finish: str, prompt_text: str, reward_input: RewardInput
    ) -> Grade:
        letter = self._reference_letter(reward_input.task, answer)
        text = after_thinking(response, prompt_text)
        chosen = None if text is None else _extract_choice(text.strip(), finish != "stop")
        return Grade(float(chosen == letter), extracted=chosen or "")

    def _reference_letter(self, task: Task, answer: Any) -> str:
        if isinstance(task, MultipleChoiceTask):
            answer = task.answer_letter
        text = str(answer).strip(" ().").upper()
        if (number := whole_number(text)) is not None:
            if self.first is None:
                raise ValueError(
                    f"its answer is {text}: set the option `first` to A's number, 0 or 1"
                )
            if 0 <= number - self.first < len(_LETTERS):
                return _LETTERS[number - self.first]
        if len(text) != 1 or text not in _LETTERS:
            raise ValueError(f"its answer should be a letter from A to J, not {answer!r:.60}")
        return text


def _extract_choice(text: str, truncated: bool) -> str | None:
    """Return the option letter that a response picks, or None if it picks none or several.

    The letter comes from the marked answer, such as a box or "Answer: B". Without a marker, it
    comes from the start or the end of the response, unless the response is `truncated`.
    """
    text = normalize_symbols(text)
    if claims := find_claims(text, truncated, numeric=False, markers=_MARKER):
        committed = committed_answer(text, claims)
        if committed is None or re.fullmatch(r"(?:\W*[A-J]\W*,)+\W*[A-J]\W*", committed):
            return None
        marked = text[claims[-1].marker.end() :]
        if leading := _LEADING.match(marked):
            return None if _lists_options(marked) else leading[1].upper()
        return _named_letter(_sentences(marked)[0])
    if truncated:
        return None
    if (leading := _LEADING.match(text)) and not _lists_options(text):
        return leading[1].upper()
    if label := _LABEL.match(text.rpartition("\n")[2]):
        letter, rest = label[1].upper(), label.string[label.end() :]
        is_listed = _lists_options(text.rpartition("\n\n")[2])
        return None if is_listed else _named_letter(f"({letter}) {rest}")
    sentences = _sentences(text)
    last = next(
        (s for s in reversed(sentences) if re.search(r"(?i)answer(?: is|:)", s)), sentences[-1]
    )
    return _named_letter(last) if _PICKS.search(last) else None


def _lists_options(text: str) -> bool:
    """Whether the first paragraph lists options, with different letters starting its lines."""
    return len({label.upper() for label in _LABEL.findall(text.strip().partition("\n\n")[0])}) > 1


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!])\s+|\n+", text.strip())


def _named_letter(sentence: str) -> str | None:
    """Return the only letter that a sentence names, unless the sentence rejects or doubts it."""
    named = set(_NAMED.findall(sentence))
    is_rejected = _REJECTS.search(_TURNS_OUT.sub("", sentence))
    return named.pop() if len(named) == 1 and not is_rejected else None
