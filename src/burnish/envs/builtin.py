"""The built-in `calculator` and `python` tools, and the `guess` environment.

The calculator evaluates an expression's syntax tree, and runs no code. The model reads the tools'
docstrings and error messages, so editing them changes runs.
"""

import ast
import math
import operator
import random
import re
import threading
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from functools import partial
from typing import Any

from burnish.envs.env import Env, Step
from burnish.plugins.awaiting import count_cpu_cores, pause_timeout
from burnish.plugins.options import Sandboxed

_MAX_CHARACTERS = 1000
_MAX_BITS = 10_000
_DIGITS = 15
"""The number of significant digits shown for an inexact result. A float always preserves 15."""
_PERCENTAGE = re.compile(r"\d%(?!\d)|%\s*(\+|-\s)")
"""Finds a `%` that Python would misread, as it reads `15% + 10` as 15 modulo +10."""
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (3 + 4) * 2^10 / sqrt(5).
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"the expression is over {_MAX_CHARACTERS} characters")
    if _PERCENTAGE.search(expression):
        raise ValueError("for a percentage, write 15/100, and for a remainder, 15 % 4")
    text = expression.replace("^", "**").replace("\u00d7", "*").replace("\u00f7", "/")
    rounded: list[float] = []
    try:
        value = _evaluate(ast.parse(text.strip().rstrip("= "), mode="eval").body, rounded)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("that is not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ZeroDivisionError("division by zero") from None
    if value.denominator == 1 and not rounded:
        return str(value)
    return f"{Context(prec=_DIGITS).divide(value.numerator, value.denominator):g}"


def _evaluate(node: ast.expr, rounded: list[float]) -> Fraction:
    """Evaluate a node with exact fractions, so that 0.1 + 0.2 is 0.3.

    Each intermediate result that is not exact, such as `exp(50)`, is appended to `rounded`.
    """
    evaluate = partial(_evaluate, rounded=rounded)
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            result: Any = number
        case ast.Name(id=name) if name in _CONSTANTS:
            result = _CONSTANTS[name]
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            result = -evaluate(operand) if isinstance(sign, ast.USub) else evaluate(operand)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            result = _OPERATORS[type(sign)](evaluate(left), evaluate(right))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](*(_to_int_if_whole(evaluate(argument)) for argument in args))
        case _:
            raise ValueError(f"use numbers, + - * / // % ^, and {', '.join(_FUNCTIONS)}")
    if isinstance(result, complex):
        raise ValueError("the result is not a real number")
    if isinstance(result, float) and not _is_exact(result, isinstance(node, ast.Constant)):
        rounded.append(result)
    exact = Fraction(repr(result)) if isinstance(result, float) else Fraction(result)
    _require_small(_bit_length(exact))
    return exact


def _is_exact(value: float, is_literal: bool) -> bool:
    """Return whether the calculator can treat a float as exact, and not as rounded.

    A literal is exact if it has at most `_DIGITS` significant digits. A computed result is exact if
    it is a whole number of at most that many digits, such as `sqrt(16)`.
    """
    if is_literal:
        return float(f"{value:.{_DIGITS}g}") == value
    return value.is_integer() and abs(value) < 10**_DIGITS


def _to_int_if_whole(value: Fraction) -> Fraction | int:
    return value.numerator if value.denominator == 1 else value


def _power(base: Fraction, exponent: Fraction) -> Any:
    if _bit_length(base) * abs(exponent) <= _MAX_BITS or abs(base) in (0, 1):
        return base**exponent
    try:
        return float(base) ** float(exponent)
    except OverflowError:
        raise ValueError("the result has too many digits") from None


def _factorial(number: int) -> int:
    _require_small(number * 5)
    return math.factorial(number)


def _round(number: Fraction, places: int = 0) -> Fraction:
    _require_small(abs(places) * 4)
    unit = Fraction(10) ** -places
    rounded = math.floor(abs(number) / unit + Fraction(1, 2)) * unit  # A half rounds away from 0.
    return rounded if number >= 0 else -rounded


def _bit_length(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _require_small(bits: float | Fraction) -> None:
    if bits > _MAX_BITS:
        raise ValueError("the result has too many digits")


_OPERATORS: dict[type, Callable[[Fraction, Fraction], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in "sqrt exp log log10 sin cos tan floor ceil".split()},
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "factorial": _factorial,
}


_cpu_slots = threading.Semaphore(count_cpu_cores())
"""Limits the `python` tool to one running program per CPU core. More programs would slow each other
down until they time out."""


class Python(Sandboxed):
    """Runs each program in a fresh sandbox, and returns its output."""

    def __call__(self, code: str) -> str:
        """Run a Python program, and see what it prints. Nothing is kept from an earlier call.

        Args:
            code: The program.
        """
        with pause_timeout():
            _cpu_slots.acquire()
        try:
            result = self.sandbox.run(code, echo=True)
        finally:
            _cpu_slots.release()
        if result.status is None:
            raise TimeoutError(f"the program ran for over {self.seconds:g} seconds")
        if result.overflowed:
            raise RuntimeError("the program printed too much")
        printed = (result.output + result.errors).rstrip()
        if result.status:
            raise RuntimeError(f"the program ended with status {result.status}\n{printed}".rstrip())
        return printed or "It printed nothing."


class Guess(Env):
    """An environment in which the model guesses a number, with hints of "higher" and "lower".

    With the defaults, binary search always wins, and a player who ignores the hints wins 3 games in
    7.
    """

    def __init__(self, highest: int = 7, guesses: int = 3) -> None:
        if highest < 2 or guesses < 1:
            raise ValueError("`highest` should be 2 or more, and `guesses` 1 or more")
        self._highest, self._left = highest, guesses
        self._secret = 0

    def reset(self, seed: int) -> str:
        self._secret = random.Random(seed).randint(1, self._highest)
        return f"Guess my number from 1 to {self._highest}. Reply with one number."

    def step(self, response: str) -> Step:
        self._left -= 1
        numbers = set(re.findall(r"(?<![0-9])[0-9]{1,9}(?![0-9])", response))
        guess = int(numbers.pop()) if len(numbers) == 1 else None
        if guess == self._secret or not self._left:
            return Step(reward=float(guess == self._secret), done=True)
        if guess is None:
            return Step("Reply with one number.")
        return Step(f"{'Higher' if self._secret > guess else 'Lower'} than {guess}. Guess again.")
