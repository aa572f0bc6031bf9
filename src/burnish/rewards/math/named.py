"""Matching up answers that assign values to names, such as `|PQ| = 6` and `x = 3, y = 8`."""

import re
from string import ascii_lowercase

from burnish.rewards.math.latex import unwrap_text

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


def pair_values(given: str, expected: str) -> list[tuple[str, str]]:
    """Remove the names, and return the pairs of values that must all be equal.

    Answers whose names do not correspond are returned whole, to be compared as equations.
    The list is empty if the answers have different numbers of values.
    """
    # A response may say `m + n = 25` for 25, but the reference `x + y = 5` is a line.
    actual, reference = (
        _assignments(given, allow_sums=True),
        _assignments(expected, allow_sums=False),
    )
    if actual and actual.keys() == reference.keys():
        return [(actual[name], reference[name]) for name in actual]
    if actual and reference:
        if _is_one_variable(actual | reference) and (len(actual) == 1) != (len(reference) == 1):
            return [(", ".join(actual.values()), ", ".join(reference.values()))]
        if list(actual) == [f"({','.join(reference)})"]:
            return _pair_in_order(next(iter(actual.values())), reference)
        if list(reference) == [f"({','.join(_in_order(actual))})"]:
            return pair_values(given, *reference.values())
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
    """Return the value or values of each name. It is empty unless every part assigns to a name."""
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
    return (
        any(map(str.isalpha, core))
        and not _ARITHMETIC.search(core)
        and (not is_sum or (allow_sums and not core.lstrip().startswith("-")))
    )


def _is_one_variable(assignments: dict[str, str]) -> bool:
    """Whether the names differ only in their indices, as the roots `x_1` and `x_2` do."""
    return len({re.sub(r"_\d+$", "", name) for name in assignments}) == 1


def _in_order(assignments: dict[str, str]) -> dict[str, str]:
    """Sort names that have a usual order, such as x, y, z. Others keep their written order."""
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
    """Split a list outside any brackets. Each item comes with the separator before it."""
    items, separator, start, depth = [], "", 0, 0
    for token in _SEPARATOR.finditer(answer):
        if not token[1]:
            depth += 1 if token[0] in "({[" else -1
        elif depth == 0:
            items.append((separator, answer[start : token.start()]))
            separator, start = token[1], token.end()
    return [*items, (separator, answer[start:])]
