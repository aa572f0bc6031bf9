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
_UNIT = re.compile(r"(\\(text|mathrm)\{[^{}\d]*\}|\^\{?\\circ\}?|\u00b0|\\?%)$")
_SCALE = re.compile(r"\b(hundred|thousand|million|billion|trillion)", re.IGNORECASE)
_HEDGE = re.compile(r"(\bnot|\d,? or|\d,)\s*\$?$")
_LONGEST_NUMBER = 200


def math(response: str, answer: Any, finish: str = "stop") -> float:
    r"""1 if the response commits to the number `answer`, else 0. Numbers are compared exactly.

    The final answer is the last `\boxed{}`, or else the number after the last `####`, or else the
    last number. Of a response that was cut off, only a closed box counts. Nothing inside a think
    block does.
    """
    expected = _whole_number(str(answer).rpartition("####")[2])
    if expected is None:
        raise ValueError(
            f"the answer {str(answer)[:60]!r} is not a number, and `math` compares only numbers"
        )
    return float(_final_answer(response, finish) == expected)


def _final_answer(response: str, finish: str) -> Fraction | None:
    text = response.rpartition("</think>")[2]
    if "<think>" in text:
        return None
    if "\\boxed" in text:
        return _last_box(text)
    if finish != "stop":
        return None
    text = _plain(text)
    if "####" in text:
        marked = text.rpartition("####")[2].strip().partition("\n")[0]
        if len(numbers := list(_NUMBER.finditer(marked))) == 1:  # else it is a heading
            return _value(numbers[0])
    *_, last = None, *_NUMBER.finditer(text)
    if last is None or _HEDGE.search(text[max(0, last.start() - 16) : last.start()]):
        return None
    return _value(last)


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
    bare = _UNIT.sub("", _plain(text).replace("$", "").strip()).strip().removeprefix("+")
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
