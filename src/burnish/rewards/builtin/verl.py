"""verl's scoring rules for GSM8K, MATH and DAPO-Math, so that scores are comparable with verl's.

They compare strings, and keep verl's limitations: `18.0` does not equal `18`, and the thinking is
searched for an answer too. The `verl` reward picks a rule for each row by its `data_source`.
"""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, Literal

from burnish.plugins.calling import Signature
from burnish.rewards.builtin import BuiltinReward
from burnish.rewards.builtin.answers import Math
from burnish.rewards.builtin.code import Code
from burnish.types import Grade, Task

_TAIL = 300
"""verl reads only this many characters from the end of a response."""
_BOX_TAIL = 100

# Minerva's clean-up (Lewkowycz et al. 2022, appendix D.1), in the order in which verl applies it.
_FIRST_REMOVED = ("an ", "a ")
_UNITS = (
    r"square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits "
    "cents degrees cm gm pounds meters meals edges students childrentickets multiples"
).split()
_UNIT_MARKS = [
    *(rf"\text{{{inside}" for inside in ("s}", ".}", "\ns}", "}^2", "}^3", "\n}", "}")),
    *r'\mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots'.split(),
]
_REPLACED = {
    **dict.fromkeys(_FIRST_REMOVED, ""),
    ".$": "$",
    **dict.fromkeys((r"\$", "\\ ", " "), ""),
    "mbox": "text",
    **dict.fromkeys((r",\text{and}", r"\text{and}"), ","),
    r"\text{m}": r"\text{}",
    **dict.fromkeys((*_UNITS, *_UNIT_MARKS), ""),
}
_REWRITTEN = {
    r"[^$\n]*\$([^$\n]*)\$.*": r"\1",
    **{rf"\\{command}\{{([^}}\n]*)\}}": r"\1" for command in ("text", "textbf", "overline")},
    r"\\boxed\{(.*)\}": r"\1",
    r"frac([^{])(.)": r"frac{\1}{\2}",
    r"sqrt([^{])": r"sqrt{\1}",
    r"\$": "",
}

# The clean-up of MATH's own evaluation (Hendrycks et al. 2021), in its order.
_MATH_REWRITTEN = {
    r"\n|\\!": "",
    r"\\\\": r"\\",
    r"[td]frac": "frac",
    r"\\left|\\right|\^\{\\circ\}|\^\\circ|\\\$": "",
    r"\\text\{ .*": "",
    r"\\?\\%": "",
    r"(^|[ {])\.": r"\g<1>0.",
    r"^[^=]{0,2}=([^=]*)$": r"\1",
    r"\\sqrt([^{])": r"\\sqrt{\1}",
    " ": "",
    r"\\frac([^{])([^{])": r"\\frac{\1}{\2}",
    r"\\frac([^{])\{": r"\\frac{\1}{",
    r"^0\.5$": "1/2",
    r"^(0|-?[1-9]\d*)/(0|-?[1-9]\d*)$": r"\\frac{\1}{\2}",
}


class Gsm8k(BuiltinReward):
    """The `gsm8k` reward: 1 if the number after `####` equals the reference.

    With `method="flexible"`, the response's last number is compared instead.
    """

    score_range = (0, 1)

    method: Literal["strict", "flexible"] = "strict"
    format_score: float = 0.0
    """The reward for a wrong number in the right format."""

    def __call__(self, response: str, answer: Any) -> Grade:
        tail = response[-_TAIL:]
        if self.method == "strict":
            found = [number.replace(",", "") for number in re.findall(r"#### (-?[0-9.,]+)", tail)]
        else:
            found = re.findall(r"-?[0-9.,]+", tail)
            found = [number for number in found if number != "."] or found
        if not found:
            return Grade(0.0, extracted="")
        # verl's GSM8K data has no commas in its reference answers.
        right = found[-1] == str(answer).replace(",", "")
        return Grade(1.0 if right else self.format_score, extracted=found[-1])


class DapoMath(BuiltinReward):
    """The `dapo_math` reward: 1 if the last `Answer:` line is right, and -1 otherwise."""

    score_range = (-1, 1)

    strict_box: bool = False
    """Whether to compare the exact content of the last box, instead of the `Answer:` line."""

    def __call__(self, response: str, answer: Any) -> Grade:
        if self.strict_box:
            given, expected = _last_box(response[-_BOX_TAIL:]), str(answer)
        else:
            found = re.findall(r"answer\s*:\s*(.+)", response[-_TAIL:], re.IGNORECASE)
            given = _normalize_minerva(found[-1]) if found else None
            expected = _normalize_minerva(str(answer))
        right = given == expected
        return Grade(1.0 if right else -1.0, {"acc": float(right)}, extracted=given or "")


class BoxedMath(BuiltinReward):
    """The `boxed_math` reward: 1 if the last box matches, after MATH's normalization."""

    score_range = (0, 1)

    def __call__(self, response: str, answer: Any) -> Grade:
        _, bare, rest = response.rpartition("\\boxed ")
        found = rest.partition("$")[0] if bare else _last_box(response)
        given = None if found is None else _normalize_hendrycks(found)
        return Grade(float(given == _normalize_hendrycks(str(answer))), extracted=given or "")


class Geometry3k(Math):
    """verl's rule for Geometry3K: 0.9 if the last box is right, plus 0.1 for the format.

    The format is a `<think>` block at the start, followed by a boxed answer.
    """

    def __call__(self, response: str, answer: Any, finish: str, prompt_text: str) -> Grade:
        found = _last_box(response)
        grade = super().__call__(f"\\boxed{{{found}}}" if found else "", answer, "stop", "")
        _, _, after_thinking = response.partition("</think>")
        formatted = (
            response.startswith("<think>") and "}" in after_thinking.partition("\\boxed{")[2]
        )
        return replace(grade, reward=0.9 * (grade.reward or 0) + 0.1 * formatted)


def _normalize_hendrycks(text: str) -> str:
    for pattern, new in _MATH_REWRITTEN.items():
        text = re.sub(pattern, new, text)
    return text


def _normalize_minerva(answer: str) -> str:
    text = answer.rpartition("=")[2]
    for old, new in _REPLACED.items():
        text = text.replace(old, new)
    for pattern, new in _REWRITTEN.items():
        text = re.sub(pattern, new, text)
    digits = text.replace(",", "")
    return (digits if digits.isdigit() else text).strip()


def _last_box(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:index]
    return None


log = logging.getLogger(__name__)

_RULES: dict[Callable[[], BuiltinReward], str] = {
    Gsm8k: "openai/gsm8k",
    BoxedMath: "lighteval/MATH DigitalLearningGmbH/MATH-lighteval HuggingFaceH4/MATH-500",
    DapoMath: "math_dapo math math_dapo_reasoning aime*",
    Geometry3k: "hiyouga/geometry3k",
    Math: "numina_*",
    Code: "codecontests apps codeforces taco",
}
"""Each reward, with the space-separated `data_source` patterns that it grades. `Math` and `Code`
are Burnish's own graders, and replace the ones that verl takes from PRIME and MathRuler."""


class BySource(BuiltinReward):
    """The `verl` reward: the equivalent of verl's `default_compute_score`."""

    column: str = "data_source"

    @classmethod
    def columns_for(cls, options: Mapping[str, Any]) -> tuple[str, ...]:
        return (str(options.get("column", cls().column)), *Code.column_names)

    def check(self, task: Task) -> None:
        rule = self._rule(task.columns)
        rule.check(task)
        if isinstance(rule, Math | Code):
            source, own = task.columns[self.column], "math" if isinstance(rule, Math) else "code"
            log.warning(
                "`%s` is graded by Burnish's `%s`, so scores may differ from verl's.", source, own
            )

    def __call__(self, answer: Any, columns: Mapping[str, Any], **offered: Any) -> Any:
        rule: Any = self._rule(columns)
        return Signature(rule, "The reward").call({**offered, "answer": answer, "columns": columns})

    def _rule(self, columns: Mapping[str, Any]) -> BuiltinReward:
        if self.column not in columns:
            raise ValueError(f"it has no column `{self.column}`, which says how it is graded")
        return _rule_for(str(columns[self.column]))


@cache
def _rule_for(source: str) -> BuiltinReward:
    for rule, names in _RULES.items():
        if any(fnmatchcase(source, name) for name in names.split()):
            return rule()
    known = ", ".join(" ".join(_RULES.values()).split())
    raise ValueError(f"there is no rule for the source `{source}`, only for {known}")
