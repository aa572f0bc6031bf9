"""Counts the unit tests that pass, for partial credit."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager

COUNTER_NAME = "__count_test__"
"""The global under which instrumented tests find `Tally.count`."""
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Tally:
    """The outcomes of the tests so far. Without `partial`, the first failure ends the tests."""

    def __init__(self, partial: bool) -> None:
        self._partial = partial
        self._passed = self._total = 0

    @property
    def score(self) -> float:
        """The share of the counted tests that passed, or 1 if none was counted."""
        return self._passed / self._total if self._total else 1.0

    def add(self, passed: int, total: int) -> None:
        """Record that `passed` of `total` more tests passed."""
        if passed < total and not self._partial:
            raise AssertionError
        self._passed += passed
        self._total += total

    @contextmanager
    def count(self) -> Iterator[None]:
        """Count the block as one test, which passes unless it raises."""
        try:
            yield
        except ModuleNotFoundError:
            raise  # This may mean that the tests are broken, which the caller decides.
        except Exception:
            self.add(0, 1)
        else:
            self.add(1, 1)


def count_assertions(scope: ast.Module | ast.FunctionDef) -> None:
    """Rewrite the tests' syntax tree so that each statement with an `assert` counts as one test.

    This applies to the statements at the top level and in the function `check`. A whole loop counts
    as one test, so a solution cannot change the number of tests.
    """
    for index, statement in enumerate(scope.body):
        if isinstance(statement, ast.FunctionDef) and statement.name == "check":
            count_assertions(statement)
        elif not isinstance(statement, _DEFINITIONS) and any(map(_can_fail, ast.walk(statement))):
            counter = ast.Call(ast.Name(COUNTER_NAME, ast.Load()), [], [])
            scope.body[index] = ast.With([ast.withitem(counter)], [statement])
    ast.fix_missing_locations(scope)


def _can_fail(node: ast.AST) -> bool:
    """Return whether this is an assertion, other than the `assert True` that HumanEval has."""
    return isinstance(node, ast.Assert) and ast.unparse(node.test) != "True"
