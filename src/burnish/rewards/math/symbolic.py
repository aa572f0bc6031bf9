"""Comparing expressions with math-verify, plus checks against its false positives.

math-verify rounds decimals, ignores tiny differences, and accepts a set for an ordered pair. Its
timeouts are off, because they need the main thread. Instead, expressions that are too large are not
evaluated, and the worker's time limit covers the rest.

A response must never reach `eval`. The LaTeX parser builds expressions without it, unlike
math-verify's plain-text parser, which is not used. But SymPy evaluates an infinite sum by printing
its terms as Python source, so a symbol's name must not be free text.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import normalize_latex
from math_verify import LatexExtractionConfig, verify
from math_verify.parser import parse_latex_cached

# Silence math-verify's warning that its timeouts are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Do not let math-verify remove units, since its list of them has letters that are also variables.
_NORMALIZATION = replace(LatexExtractionConfig().normalization_config, units=False, boxed="none")
_FREE_TEXT = re.compile(r"\\(?:text|mbox|variable)")
"""The commands whose argument the parser takes, unchanged, as the name of a symbol."""
_REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\{(\d+)\}")
_DECIMAL = re.compile(r"(\d*)\.(\d+)")
_MAX_ARGUMENT = 5000
"""The largest exponent, or argument of a factorial, that is evaluated."""
_MAX_LOGARITHM = 50_000
_DIGITS = 60


def same_expression(given: str, expected: str) -> bool:
    """Return whether two LaTeX expressions are equivalent, or False if either does not parse."""
    actual, reference = _parse(given), _parse(expected)
    if actual is None or reference is None:
        return False
    try:
        if not (_is_tractable(actual) and _is_tractable(reference)):
            return sympy.srepr(actual) == sympy.srepr(reference)
        agreed = verify(reference, actual, timeout_seconds=None, allow_set_relation_comp=True)
        return agreed and _same_values(actual, reference)
    except (ArithmeticError, TypeError, ValueError, AttributeError, RecursionError):
        return False  # SymPy raises these for an expression that makes no sense.


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    exact = _DECIMAL.sub(_as_fraction, _REPEATING.sub(_as_fraction, text))
    # Normalization removes characters and renames commands, so the check has to come after it.
    latex = normalize_latex(exact, _NORMALIZATION)
    if _FREE_TEXT.search("".join(latex.split())):
        return None
    try:
        return parse_latex_cached(latex)
    except Exception:  # The parser reports a syntax error as a plain `Exception`.
        return None


def _as_fraction(match: re.Match[str]) -> str:
    whole, places, *repeating = match.groups()
    value = Fraction(int(f"0{whole}{places}"), 10 ** len(places))
    for digits in repeating:
        value += Fraction(int(digits), (10 ** len(digits) - 1) * 10 ** len(places))
    return rf"{{\frac{{{value.numerator}}}{{{value.denominator}}}}}"


def _is_tractable(value: Any) -> bool:
    """Return whether an expression is small enough to evaluate.

    The traversal is bottom-up, so each argument is known to be safe before it is evaluated.
    """
    for part in sympy.postorder_traversal(value.as_immutable() if _is_matrix(value) else value):
        if isinstance(part, sympy.Pow):
            growing = [part.exp]
        elif isinstance(part, sympy.exp | sympy.factorial | sympy.gamma | sympy.binomial):
            growing = [part.args[-1]]
        else:
            continue
        if any(x.is_number and abs(x.evalf(5)) > _MAX_ARGUMENT for x in growing):
            return False
        size: Any = abs(part.evalf(5)) if part.is_number else 0
        if size and size.is_finite and abs(sympy.log(size)) > _MAX_LOGARITHM:
            return False
    return True


def _same_values(actual: Any, reference: Any) -> bool:
    """Whether two parsed answers hold numerically equal expressions, to 40 significant digits."""
    if isinstance(actual, sympy.Rel) and isinstance(reference, sympy.Rel):
        # Either may be rearranged or scaled, so their ratio need only be constant.
        ratio = (actual.lhs - actual.rhs) / (reference.lhs - reference.rhs)
        return _close(ratio, ratio.subs({x: 2 * x + 1 for x in ratio.free_symbols}))
    left, right = list(_expressions(actual)), list(_expressions(reference))
    if not left or not right:
        return True
    matches = [[_close(a, b) for b in right] for a in left]
    return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))


def _expressions(value: Any) -> Iterator[sympy.Expr]:
    if _is_matrix(value):
        yield from value
    elif isinstance(value, sympy.Expr):
        yield value
    elif isinstance(value, sympy.FiniteSet | sympy.Tuple | sympy.Interval):
        for part in value.args:
            yield from _expressions(part)


def _close(first: sympy.Expr, second: sympy.Expr) -> bool:
    if first == second:
        return True
    symbols = sorted(first.free_symbols | second.free_symbols, key=str)
    point = {symbol: sympy.Rational(13 + 4 * n, 11) for n, symbol in enumerate(symbols)}
    a, b = (x.doit().subs(point).evalf(_DIGITS) for x in (first, second))
    if not (a.is_number and b.is_number and a.is_finite and b.is_finite):
        return bool(a == b or not a.is_number)
    if 0 in (a, b):  # `evalf` cannot tell a sum that is exactly 0 from a tiny number.
        return bool(sympy.simplify(first - second) == 0)
    return bool(abs(a - b) <= abs(b) / 10**40)


def _is_matrix(value: Any) -> bool:
    return isinstance(value, sympy.MatrixBase)
