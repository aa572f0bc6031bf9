"""Grades a program in the sandbox, against unit tests or against input and output cases."""

import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from burnish.sandbox.runner import Sandbox

Score = float | None
"""A program's test score: 1 if every test passed, and None after a timeout. Otherwise it is 0 or,
with `partial`, the share of the tests that passed."""


class BrokenTests(Exception):
    """Raised when a task's tests are faulty, so that they cannot grade the program."""


class Case(NamedTuple):
    """One test case: the standard input, and the expected standard output."""

    input: str
    output: str


class UnitTests(NamedTuple):
    """A task's unit tests, as Python source."""

    source: str
    starter_code: str
    """The task's starter code. The tests use its definitions even if the solution replaces them."""
    entry_point: str | None
    """The name of the function under test, which is passed to `check` if the tests define that."""


def run_cases(sandbox: Sandbox, program: str, cases: Sequence[Case], partial: bool) -> Score:
    """Run `program` on each case, and compare its output, ignoring trailing whitespace.

    The expected output never enters the sandbox.
    """
    passed = 0
    for case in cases:
        result = sandbox.run(program, case.input)
        if result.status is None:
            return None
        ended_normally = not (result.status or result.overflowed)
        if ended_normally and _lines(result.output) == _lines(case.output):
            passed += 1
        elif not partial:
            return 0.0
    return passed / len(cases)


def run_unit_tests(
    sandbox: Sandbox, chunks: list[str], tests: UnitTests, separate: bool, partial: bool
) -> Score:
    """Run `tests` against the solution that results from executing `chunks` in order.

    With `separate`, the solution runs in its own sandbox, so it cannot tamper with the tests. The
    tests' process gets a random token and writes it before the verdict. A verdict without that
    token is ignored, so that it is hard to forge.
    """
    token = secrets.token_hex(16)
    with ExitStack() as stack:
        verdict = stack.enter_context(tempfile.TemporaryFile())
        arguments: dict[str, Any] = {
            "tests": tests.source,
            "starter_code": tests.starter_code,
            "entry_point": tests.entry_point,
            "partial": partial,
            "token": token,
            "verdict": verdict.fileno(),
        }
        started = []
        with _pipes() as (test_fds, solution_fds):
            if separate:
                solution_arguments = {"chunks": chunks, "pipe_fds": solution_fds}
                solution = sandbox.start(
                    ["wire", "solution"], solution_arguments, descriptors=solution_fds
                )
                started.append(stack.enter_context(solution))
            arguments |= {"pipe_fds": test_fds} if separate else {"chunks": chunks}
            descriptors = [verdict.fileno(), *test_fds]
            checks = sandbox.start(
                ["wire", "solution", "tally", "checks"], arguments, descriptors=descriptors
            )
            finish_tests = stack.enter_context(checks).finish
        result = finish_tests(sandbox.seconds)
        overflowed = result.overflowed or any(other.finish(0).overflowed for other in started)
        written = os.pread(verdict.fileno(), 1000, 0).decode(errors="replace")
    if result.status is None:
        return None
    outcome, _, reason = written.partition(f"{token} ")[2].partition(" ")
    if outcome == "broken":
        raise BrokenTests(reason)
    if outcome == "unused":
        raise BrokenTests("the tests pass without calling the solution")
    return float(reason) if outcome == "scored" and not overflowed else 0.0


@contextmanager
def _pipes() -> Iterator[tuple[list[int], list[int]]]:
    """Yield the [read, write] descriptors of the tests' side and of the solution's side.

    This process closes its copies on exit. Otherwise neither side would notice when the other dies.
    """
    (first_in, first_out), (second_in, second_out) = os.pipe(), os.pipe()
    try:
        yield [first_in, second_out], [second_in, first_out]
    finally:
        for end in (first_in, first_out, second_in, second_out):
            os.close(end)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip("\r\n").rstrip().split("\n")]
