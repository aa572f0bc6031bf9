"""verl's scoring rules for GSM8K, MATH and DAPO-Math, so that scores are comparable with verl's.

They compare strings, and keep verl's limitations: `18.0` does not equal `18`, and the thinking is
searched for an answer too.
"""

import re
from typing import Any, Literal

from burnish.rewards.builtin import BuiltinReward
from burnish.types import Grade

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
    """The `gsm8k` reward: 1 if the number after `####` is right (`flexible`: the last number)."""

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
        # Its GSM8K data comes with the references' commas removed.
        right = found[-1] == str(answer).replace(",", "")
        return Grade(1.0 if right else self.format_score, extracted=found[-1])


class DapoMath(BuiltinReward):
    """The `dapo_math` reward: 1 if the last `Answer:` line is right, and -1 otherwise."""

    strict_box: bool = False
    """Whether to compare the last box's exact content instead."""

    def __call__(self, response: str, answer: Any) -> Grade:
        if self.strict_box:
            given, expected = _last_box(response[-_BOX_TAIL:]), str(answer)
        else:
            found = re.findall(r"answer\s*:\s*(.+)", response[-_TAIL:], re.IGNORECASE)
            given, expected = (
                _normalize_minerva(found[-1]) if found else None,
                _normalize_minerva(str(answer)),
            )
        right = given == expected
        return Grade(1.0 if right else -1.0, {"acc": float(right)}, extracted=given or "")


class BoxedMath(BuiltinReward):
    """The `boxed_math` reward: 1 if the last box matches, after MATH's normalization."""

    def __call__(self, response: str, answer: Any) -> Grade:
        _, bare, rest = response.rpartition("\\boxed ")
        found = rest.partition("$")[0] if bare else _last_box(response)
        given = None if found is None else _normalize_hendrycks(found)
        return Grade(float(given == _normalize_hendrycks(str(answer))), extracted=given or "")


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
