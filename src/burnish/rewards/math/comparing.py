"""Comparing two short answers: as numbers, as words, or else as symbolic expressions.

If they assign values to names, as in `|PQ| = 6` or `x = 3, y = 8`, the values are paired up first.
"""

import re
from collections.abc import Callable
from functools import cache
from string import ascii_lowercase

from burnish.plugins.awaiting import pause_timeout
from burnish.rewards.math.latex import strip_markup, unwrap_text
from burnish.rewards.math.quantities import Quantity, read_quantity, same_quantity

MAX_ANSWER_LENGTH = 1000
"""The maximum length of an answer, in characters. A longer one is graded as wrong."""

_APPROXIMATED = re.compile(r"(?<=[\d}i]) ?\\approx ?-?[\d.,]+$")
_IN_A_BASE = re.compile(r"([0-9A-F.]+)(?:_\{?(\d+)\}?)?")
_VARIABLES = re.compile(r"(?<=\d)[a-z]{3,4}\b|\b[a-z]{3,4}(?= ?[+^])|(?<=\+) ?[a-z]{3,4}\b")
_CAPITAL = re.compile(r"\\(?:begin|end|mathbb)\{\w+\}|\\[a-zA-Z]+|([A-Z])(?!_)")
_WORKED = re.compile(r"(?:[-+*/^(){}\d., ]|\\(?:frac|times|cdot|div|sqrt))+= ?")
_CHOICE = re.compile(r"\(?([A-J])\)?|\(([a-j])\)")
_LABELED = re.compile(r"\(?([A-J])[).:] ?(?!.*\b(?:or|[A-J])\b)(.+)")
_WORD = re.compile(
    r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}|(?<![\\a-z])[ap]\.?m\b|\bno\b|[^\x00-\x7f]", re.IGNORECASE
)
_FUNCTION = re.compile(r"(?<![\\a-zA-Z])(sin|cos|tan|log|ln|exp|pi)(?![a-zA-Z])")
_CONNECTIVE = re.compile(r",? (?:and|or) ")
_TRAILING_UNIT = re.compile(
    r"(?<=[\w}]) ?((?:\\(?:text|mathrm)\{[^{}]*\}(?:\^\{?\d\}?)?)+|\^\\circ"
    r"|(?<= )\([a-z]{2}[a-z/ ]*(?:\^\d)?\))$"
)
_SEPARATOR = re.compile(r"[({\[]|[)}\]]|(,? (?:and|or) |,? ?\\text\{ ?(?:and|or) ?\}|[,;])")
_EQUALS = re.compile(r"=|\\in\b")
_INDEX = re.compile(r"_(?:\{[^{}]*\}|\w)")
_ARGUMENTS = re.compile(r"(?<=[a-zA-Z])\([^()]*\)")
_ARITHMETIC = re.compile(r"[\d^<>!*]|\\(?:[lgn]eq?|pm|mp|sqrt|cdot|times)\b|\bnot\b")
# A function, absolute value or quotient of a variable on the left side, as in `\sin x = 0`.
_UNSOLVED = re.compile(
    r"(?:^|,)[^=,]*(?:\b(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|lg|exp)(?![a-z])"
    r"|\|[^A-Z|=]+\||\\frac\{[a-z]\}|\b[a-z] ?/)[^=,]*="
)
_SEGMENT = re.compile(r"\|([A-Z]{2})\||\\overline\{([A-Z]{2})\}")


def same_answer(given: str, expected: str) -> bool:
    """Return whether the extracted answer `given` is equivalent to `expected`."""
    if len(given) > MAX_ANSWER_LENGTH:
        return False
    pairs = _pair_values(_APPROXIMATED.sub("", strip_markup(given)), strip_markup(expected))
    return bool(pairs) and all(_same_value(*map(_without_working, pair)) for pair in pairs)


def _same_value(given: str, expected: str) -> bool:
    if not given:
        return False
    digits, reference_digits = _IN_A_BASE.fullmatch(given), _IN_A_BASE.fullmatch(expected)
    if (digits and digits[2]) or (reference_digits and reference_digits[2]):
        return _same_digits(digits, reference_digits)
    if re.search(r"2 ?nd\b", unwrap_text(f"{given} {expected}")):
        given, expected = (
            "2nd" if _normalize_words(x) == "second" else x for x in (given, expected)
        )
    actual, reference = parse_quantity(given), parse_quantity(expected)
    if actual and reference:
        return same_quantity(actual, reference)
    labeled = _LABELED.fullmatch(unwrap_text(given))
    if letter := _choice_letter(expected):
        return letter == (labeled[1] if labeled else _choice_letter(given))
    if labeled and reference and (actual := parse_quantity(labeled[2])):
        return same_quantity(actual, reference)
    if _normalize_words(given) == _normalize_words(expected):
        return True
    (given, actual_unit), (expected, reference_unit) = _split_unit(given), _split_unit(expected)
    if not (actual_unit and reference_unit and same_quantity(actual_unit, reference_unit)):
        return False
    given, expected = _as_expression(given), _as_expression(expected)
    if _WORD.search(_VARIABLES.sub("", f"{given} {expected}")) or not _same_form(given, expected):
        return False
    return _load_symbolic()(_protect_capitals(given), _protect_capitals(expected))


def _same_digits(actual: re.Match[str] | None, reference: re.Match[str] | None) -> bool:
    """Compare numbers written in a base, such as `52_8`. The response may omit the base."""
    if not (actual and reference):
        return False
    return actual[1] == reference[1] and actual[2] in (None, reference[2] or "10")


def _protect_capitals(expression: str) -> str:
    """Rename capital variables, because math-verify would treat `R` and `r` as equal."""
    return _CAPITAL.sub(lambda m: f" {m[1].lower()}_{{99}} " if m[1] else m[0], expression)


def parse_quantity(answer: str) -> Quantity | None:
    """Parse an answer as a number with a unit, or return None. Apply `strip_markup` first."""
    plain = unwrap_text(answer)
    return read_quantity(plain, in_text_command=plain != answer and not answer.startswith("\\text"))


def _without_working(answer: str) -> str:
    """Remove arithmetic that leads up to the value, as in `5 + 7 = 12`."""
    while worked := _WORKED.match(answer):
        left, rest = parse_quantity(worked[0].rstrip("= ")), answer[worked.end() :]
        right = parse_quantity(rest.partition("=")[0].strip())
        if not right and re.search(r"(?<![\\a-z])[a-z]", rest):  # An equation, as in `0 = x + 1`.
            break
        if left and right and not same_quantity(left, right):  # A false equality, as in `7 = 5`.
            break
        answer = rest
    return answer


def _choice_letter(answer: str) -> str | None:
    match = _CHOICE.fullmatch(unwrap_text(answer))
    return match and (match[1] or match[2]).upper()


def _normalize_words(answer: str) -> str:
    """Normalize an answer for string comparison. Case is ignored in words, not in variables."""
    text = unwrap_text(answer)
    if _WORD.search(text):
        text = re.sub(r"(?<=[a-z])\.", "", text.casefold())
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _split_unit(answer: str) -> tuple[str, Quantity | None]:
    """Split a trailing unit from an answer. Returns the rest, and the unit as a `Quantity` of 1.

    The quantity has an empty unit if the answer has no suffix, and is None if the suffix is not a
    valid unit.
    """
    unit = _TRAILING_UNIT.search(answer)
    if unit is None or re.fullmatch(r"\\\w+\{ ?[ie] ?\}", unit[1]):
        return answer, read_quantity("1")
    one = read_quantity(f"1 {unwrap_text(unit[1])}", in_text_command=unit[1][0] != "(")
    if one is None and unit[1][0] == "(":  # It is a factor, as in `2 (ab)`.
        return answer, read_quantity("1")
    return answer[: unit.start()], one if one and one.value == 1 else None


def _as_expression(answer: str) -> str:
    """Rewrite an answer as LaTeX that math-verify parses correctly."""
    text = _FUNCTION.sub(r"\\\1 ", _CONNECTIVE.sub(", ", unwrap_text(answer)))
    text = text.replace("\\$", "").replace("**", "^").replace("<=", r"\le ").replace(">=", r"\ge ")
    text = re.sub(r"(?<=[ x-z])!=", r"\\ne ", text)  # In `5!=120` it is a factorial.
    number = read_quantity(text)
    if number and not number.unit:  # math-verify would read 1,000 as a list, and 1e3 as 3e
        return rf"\frac{{{number.value.numerator}}}{{{number.value.denominator}}}"
    return re.sub(r"\^(-?\d+)", r"^{\1}", text)


def _same_form(given: str, expected: str) -> bool:
    """Return whether two answers have forms that math-verify can be trusted to compare.

    It would accept an equation for a value, or a set for a tuple, so those pairs give False. So
    does a colon in either answer, or an approximation or digits separated by a space in `given`.
    """
    if ("=" in given) != ("=" in expected) and not re.search(r"[<>]|\\[lg]e", given + expected):
        return False
    # A colon may be a time and not a ratio, and 2:15 is not 4:30.
    if re.search(r"(?<![_^])\d \d|\\approx", given) or ":" in given + expected:
        return False
    forms = {_bracket_kind(given), _bracket_kind(expected)}
    return forms != {"ordered", "unordered"}


def _bracket_kind(answer: str) -> str | None:
    if "," not in answer or re.search(r"[<>]|\\[lg]e", answer):
        return None
    return "ordered" if answer[0] in "([" or answer.startswith("\\langle") else "unordered"


@cache
def _load_symbolic() -> Callable[[str, str], bool]:
    """Import the symbolic comparison on first use, since SymPy takes a second to load."""
    with pause_timeout():
        from burnish.rewards.math.symbolic import same_expression

        same_expression(r"\frac{\sqrt{8}}{2} + x", r"x + \sqrt{2}")  # Warm up the parser too.
    return same_expression


def _pair_values(given: str, expected: str) -> list[tuple[str, str]]:
    """Pair up the corresponding values of two answers such as `x = 3, y = 8`.

    The answers are equal if every pair is. Answers whose names do not correspond are returned whole
    as one pair, to be compared as equations. The list is empty if the answers have different
    numbers of values.
    """
    # A sum counts as a name only in the response. `m + n = 25` matches the reference 25, but the
    # reference `x + y = 5` is the equation of a line.
    actual = _assignments(given, allow_sums=True)
    reference = _assignments(expected, allow_sums=False)
    if actual and actual.keys() == reference.keys():
        return [(actual[name], reference[name]) for name in actual]
    if actual and reference:
        if _is_one_variable(actual | reference) and (len(actual) == 1) != (len(reference) == 1):
            return [(", ".join(actual.values()), ", ".join(reference.values()))]
        if list(actual) == [f"({','.join(reference)})"]:
            return _pair_in_order(next(iter(actual.values())), reference)
        if list(reference) == [f"({','.join(_in_order(actual))})"]:
            return _pair_values(given, *reference.values())
    elif reference and "=" not in given:
        if _is_one_variable(reference) and not (len(reference) > 1 and given.startswith("(")):
            return [(given, ", ".join(reference.values()))]
        return _pair_in_order(given, reference)
    elif actual and "=" not in expected and not _UNSOLVED.search(given):
        if _is_one_variable(actual) and not (len(actual) > 1 and expected.startswith("(")):
            return [(", ".join(actual.values()), expected)]
        return [pair[::-1] for pair in _pair_in_order(expected, _in_order(actual))]
    return [(given, expected)]


def _assignments(answer: str, allow_sums: bool) -> dict[str, str]:
    """Parse an answer such as `x = 3, y = 8` into values by name, or return an empty dict."""
    found: dict[str, str] = {}
    name = ""
    for separator, part in _split(answer):
        left, *right = _EQUALS.split(part, maxsplit=1)
        if name and not right:  # As in `x = 2, 3` or `x = 1,000`.
            found[name] += separator + part
        elif right and _is_name(left, allow_sums):
            name = re.sub(r"[{} ]", "", _SEGMENT.sub(r"\1\2", unwrap_text(left)))
            found[name] = f"{found[name]}, {right[0]}" if name in found else right[0]
        else:
            return {}
    return {name: " ".join(value.split()) for name, value in found.items()}


def _is_name(text: str, allow_sums: bool) -> bool:
    """Whether the left side of an equation only names a quantity, with nothing to solve."""
    core = _ARGUMENTS.sub("", _INDEX.sub("", text))
    is_sum = "+" in core or "-" in core
    if is_sum and (not allow_sums or core.lstrip().startswith("-")):
        return False
    return any(map(str.isalpha, core)) and not _ARITHMETIC.search(core)


def _is_one_variable(assignments: dict[str, str]) -> bool:
    """Whether the names differ only in their indices, as the roots `x_1` and `x_2` do."""
    return len({re.sub(r"_\d+$", "", name) for name in assignments}) == 1


def _in_order(assignments: dict[str, str]) -> dict[str, str]:
    """Sort assignments whose names have a usual order, such as x, y, z. Others stay as written."""
    if "".join(sorted(assignments)) in ascii_lowercase or _is_one_variable(assignments):
        return dict(sorted(assignments.items()))
    return assignments


def _pair_in_order(listed: str, assignments: dict[str, str]) -> list[tuple[str, str]]:
    """Pair the items of a list or tuple with the assigned values, one for one."""
    items = _split(listed)
    if len(items) == 1 and listed.startswith("(") and listed.endswith(")"):
        items = _split(listed[1:-1])
    if len(items) != len(assignments):
        return []
    return list(zip((item.strip() for _, item in items), assignments.values(), strict=True))


def _split(answer: str) -> list[tuple[str, str]]:
    """Split an answer at separators outside brackets. Returns (preceding separator, item) pairs."""
    items, separator, start, depth = [], "", 0, 0
    for token in _SEPARATOR.finditer(answer):
        if not token[1]:
            depth += 1 if token[0] in "({[" else -1
        elif depth == 0:
            items.append((separator, answer[start : token.start()]))
            separator, start = token[1], token.end()
    return [*items, (separator, answer[start:])]
