"""The `math` reward: is the response's final answer the reference number?"""

import re
from fractions import Fraction
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])-\$?)?(?<![\d.])(?P<top>{_DIGITS})(?:[eE](?P<power>[-+]?\d+))?"
    rf"(?: ?/ ?(?P<bottom>{_DIGITS}))?"
)
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\s*(?:\{(-?[\d.]+)\}|(\d))\s*(?:\{([\d.]+)\}|(\d))")
_UNIT = re.compile(r"( (?!pi\b)[a-zA-Z]{2,}(\^\{?[23]\}?)?| [gms]|\^\{?\\circ\}?|\u00b0|\\?%)+$")
_TEXT = re.compile(r"\s*\\(?:text|textbf|mathrm)\{\s*([^{}]*)\}")
_SCALE = re.compile(r"\b(hundred|thousand|million|billion|trillion)", re.IGNORECASE)
# What stands beside a number that is only a part of the answer, or one of several guesses.
_BEFORE_A_PART = re.compile(
    r"(\bnot |\d,? or |\d[, ] ?|\^[{(]?|sqrt ?[{(]?|\u221a|\\pm ?|\u00b1)\$?$"
)
_AFTER_A_PART = re.compile(
    rf"\^(?!\{{?\\circ)| ?\\(pi|sqrt|frac)|(,| or|, or)? \$?\d| {_SCALE.pattern}"
)
_LONGEST_NUMBER = 200


def math(response: str, answer: Any, finish: str = "stop", prompt_text: str = "") -> float:
    r"""1 if the response commits to the number `answer`, else 0. Numbers are compared exactly.

    The final answer is the last `\boxed{}`, or else the number after the last `####`, or else the
    last number. Of a response that was cut off, only a closed box counts. Nothing inside a think
    block does, whether the response or the chat template opened it.
    """
    expected = _whole_number(str(answer).rpartition("####")[2])
    if expected is None:
        raise ValueError(
            f"the answer {str(answer)[:60]!r} is not a number, and `math` compares only numbers"
        )
    opened = "<think>" if prompt_text.rstrip().endswith("<think>") else ""
    return float(_final_answer(opened + response, finish) == expected)


def _final_answer(response: str, finish: str) -> Fraction | None:
    text = response.rpartition("</think>")[2]
    if "<think>" in text:
        return None
    if "\\boxed" in text:
        return _last_box(text)
    if finish != "stop":
        return None
    text = _plain(text)
    _, marker, rest = text.rpartition("####")
    marked = _NUMBER.match(rest := rest.lstrip(" $")) if marker else None
    if marked and not re.match(r"\d+\. \w", rest):  # that would be a heading
        return _standing_alone(marked)
    *_, last = None, *_NUMBER.finditer(text)
    return _standing_alone(last) if last else None


def _standing_alone(number: re.Match[str]) -> Fraction | None:
    before = number.string[max(0, number.start() - 16) : number.start()]
    if _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(number.string, number.end()):
        return None
    return _value(number)


def _last_box(text: str) -> Fraction | None:
    """None for a box that never closes, or that ends a list of boxes with different numbers."""
    *earlier, (value, _) = (_read_box(rest) for rest in text.split("\\boxed")[1:])
    if earlier:
        before, between = earlier[-1]
        if before != value and re.fullmatch(r"\W*((or|and)\W*)?", between):
            return None
    return value


def _read_box(rest: str) -> tuple[Fraction | None, str]:
    """From the text after `\\boxed`: the number in the braces, and the text after them."""
    rest, depth = rest.lstrip(), 0
    for index, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return _whole_number(rest[1:index]), rest[index + 1 :]
    return None, ""


def _whole_number(text: str) -> Fraction | None:
    """The value of a text that is one number, with at most a unit or a currency sign."""
    if len(text.strip()) > _LONGEST_NUMBER or _SCALE.search(text):
        return None
    bare = _TEXT.sub(r" \1", _plain(text)).replace("$", "").strip()
    bare = _UNIT.sub("", bare).strip().removeprefix("+")
    match = _NUMBER.fullmatch(bare.removesuffix("."))
    return _value(match) if match else None


def _plain(text: str) -> str:
    """With LaTeX's ways to write a number replaced by the plain ones."""
    for fancy, plain in (
        ("\u2212", "-"),
        ("{,}", ","),
        ("\\$", "$"),
        ("\\,", ""),
        ("\\!", ""),
        ("\\ ", " "),
    ):
        text = text.replace(fancy, plain)
    return _FRACTION.sub(lambda m: f"{m[1] or m[2]}/{m[3] or m[4]}", text)


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _LONGEST_NUMBER or abs(power := int(match["power"] or 0)) > _LONGEST_NUMBER:
        return None
    top, bottom = (
        Fraction(part.replace(",", "")) for part in (match["top"], match["bottom"] or "1")
    )
    return (-1 if match["sign"] else 1) * top * Fraction(10) ** power / bottom if bottom else None
