"""Whether two short answers are the same: as numbers, as words, or else as expressions."""

import re
from collections.abc import Callable
from functools import cache

from burnish.plugins.clock import off_the_clock
from burnish.rewards.math.latex import bare, unworded
from burnish.rewards.math.named import pair_values
from burnish.rewards.math.quantities import Quantity, read_quantity, same_quantity

LONGEST_ANSWER = 1000
"""In characters."""

_APPROXIMATED = re.compile(r"(?<=[\d}i]) ?\\approx ?-?[\d.,]+$")
_IN_A_BASE = re.compile(r"([0-9A-F.]+)(?:_\{?(\d+)\}?)?")
_VARIABLES = re.compile(r"(?<=\d)[a-z]{3,4}\b|\b[a-z]{3,4}(?= ?[+^])|(?<=\+) ?[a-z]{3,4}\b")
_CAPITAL = re.compile(r"\\(?:begin|end|mathbb)\{\w+\}|\\[a-zA-Z]+|([A-Z])(?!_)")
_WORKED = re.compile(r"(?:[-+*/^(){}\d., ]|\\(?:frac|times|cdot|div|sqrt))+= ?")
_CHOICE = re.compile(r"\(?([A-J])\)?|\(([a-j])\)")
_LABELLED = re.compile(r"\(?([A-J])[).:] ?(?!.*\b(?:or|[A-J])\b)(.+)")
_WORD = re.compile(
    r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}|(?<![\\a-z])[ap]\.?m\b|\bno\b|[^\x00-\x7f]", re.IGNORECASE
)
_FUNCTION = re.compile(r"(?<![\\a-zA-Z])(sin|cos|tan|log|ln|exp|pi)(?![a-zA-Z])")
_CONNECTIVE = re.compile(r",? (?:and|or) ")
_TRAILING_UNIT = re.compile(
    r"(?<=[\w}]) ?((?:\\(?:text|mathrm)\{[^{}]*\}(?:\^\{?\d\}?)?)+|\^\\circ"
    r"|(?<= )\([a-z]{2}[a-z/ ]*(?:\^\d)?\))$"
)


def same_answer(given: str, expected: str) -> bool:
    if len(given) > LONGEST_ANSWER:
        return False
    pairs = pair_values(_APPROXIMATED.sub("", bare(given)), bare(expected))
    return bool(pairs) and all(_same_value(*map(_without_working, pair)) for pair in pairs)


def _same_value(given: str, expected: str) -> bool:
    if not given:
        return False
    if any((base := _IN_A_BASE.fullmatch(text)) and base[2] for text in (given, expected)):
        return _same_digits(given, expected)
    ours, theirs = quantity(given), quantity(expected)
    if ours and theirs:
        return same_quantity(ours, theirs)
    labelled = _LABELLED.fullmatch(unworded(given))
    if letter := _choice(expected):
        return letter == (labelled[1] if labelled else _choice(given))
    if labelled and theirs and (ours := quantity(labelled[2])):
        return same_quantity(ours, theirs)
    if _spelling(given) == _spelling(expected):
        return True
    (given, our_unit), (expected, their_unit) = _split_unit(given), _split_unit(expected)
    if not (our_unit and their_unit and same_quantity(our_unit, their_unit)):
        return False
    given, expected = _as_expression(given), _as_expression(expected)
    if _WORD.search(_VARIABLES.sub("", f"{given} {expected}")) or not _same_form(given, expected):
        return False
    return _symbolic()(_cased(given), _cased(expected))


def _same_digits(given: str, expected: str) -> bool:
    """Of numbers in some base, as `52_8`. The reference's base may be left out."""
    ours, theirs = _IN_A_BASE.fullmatch(given), _IN_A_BASE.fullmatch(expected)
    return bool(ours and theirs and ours[1] == theirs[1] and ours[2] in (None, theirs[2] or "10"))


def _cased(expression: str) -> str:
    """math-verify would take R for r."""
    return _CAPITAL.sub(lambda m: f" {m[1].lower()}_{{99}} " if m[1] else m[0], expression)


def quantity(answer: str) -> Quantity | None:
    """Of an answer that is already `bare`."""
    plain = unworded(answer)
    return read_quantity(plain, worded=plain != answer and not answer.startswith("\\text"))


def _without_working(answer: str) -> str:
    """Remove arithmetic that leads up to the value, as in `5 + 7 = 12`."""
    while worked := _WORKED.match(answer):
        left, rest = quantity(worked[0].rstrip("= ")), answer[worked.end() :]
        right = quantity(rest.partition("=")[0].strip())
        if not right and re.search(r"(?<![\\a-z])[a-z]", rest):  # 0 = x + 1
            break
        if left and right and not same_quantity(left, right):  # 7 = 5
            break
        answer = rest
    return answer


def _choice(answer: str) -> str | None:
    match = _CHOICE.fullmatch(unworded(answer))
    return match and (match[1] or match[2]).upper()


def _spelling(answer: str) -> str:
    """Words are the same in any case. Variables are not."""
    text = unworded(answer)
    if _WORD.search(text):
        text = re.sub(r"(?<=[a-z])\.", "", text.casefold())
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _split_unit(answer: str) -> tuple[str, Quantity | None]:
    """The answer before its unit, and 1 of that unit: None if it is no unit."""
    unit = _TRAILING_UNIT.search(answer)
    if unit is None or re.fullmatch(r"\\\w+\{ ?[ie] ?\}", unit[1]):
        return answer, read_quantity("1")
    one = read_quantity(f"1 {unworded(unit[1])}", worded=unit[1][0] != "(")
    if one is None and unit[1][0] == "(":  # It is a factor, as in `2 (ab)`.
        return answer, read_quantity("1")
    return answer[: unit.start()], one if one and one.value == 1 else None


def _as_expression(answer: str) -> str:
    text = _FUNCTION.sub(r"\\\1 ", _CONNECTIVE.sub(", ", unworded(answer)))
    text = text.replace("\\$", "").replace("**", "^").replace("<=", r"\le ").replace(">=", r"\ge ")
    text = re.sub(r"(?<=[ x-z])!=", r"\\ne ", text)  # In `5!=120` it is a factorial.
    number = read_quantity(text)
    if number and not number.unit:  # math-verify would read 1,000 as a list, and 1e3 as 3e
        return rf"\frac{{{number.value.numerator}}}{{{number.value.denominator}}}"
    return re.sub(r"\^(-?\d+)", r"^{\1}", text)


def _same_form(given: str, expected: str) -> bool:
    """Rules out what math-verify overlooks: an equation for a value, and a set for a pair."""
    if ("=" in given) != ("=" in expected) and not re.search(r"[<>]|\\[lg]e", given + expected):
        return False
    if re.search(r"(?<![_^])\d \d|\\approx", given) or ":" in given + expected:  # 2:15 is not 4:30
        return False
    forms = {_brackets(given), _brackets(expected)}
    return forms != {"ordered", "unordered"}


def _brackets(answer: str) -> str | None:
    if "," not in answer or re.search(r"[<>]|\\[lg]e", answer):
        return None
    return "ordered" if answer[0] in "([" or answer.startswith("\\langle") else "unordered"


@cache
def _symbolic() -> Callable[[str, str], bool]:
    """SymPy takes a second to load, which plain numbers never pay."""
    with off_the_clock():
        from burnish.rewards.math.symbolic import same_expression

        same_expression(r"\frac{\sqrt{8}}{2} + x", r"x + \sqrt{2}")  # its parser starts slowly too
    return same_expression
