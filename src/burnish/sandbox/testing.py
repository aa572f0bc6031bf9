"""Holding a program to unit tests, or to cases of input and output."""

import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

from burnish.sandbox.jail import Sandbox

Verdict = Literal["passed", "failed", "timed_out"]


class BrokenTests(Exception):
    """The fault is not the program's."""


class Case(NamedTuple):
    input: str
    output: str


class UnitTests(NamedTuple):
    source: str
    given: str
    """Code that came with the task, which the tests may use as it was written."""
    entry_point: str | None


def run_cases(jail: Sandbox, program: str, cases: Sequence[Case]) -> Verdict:
    """The program never sees an expected output. Spaces at the ends of lines do not matter."""
    for case in cases:
        ending = jail.run(program, case.input)
        if ending.status is None:
            return "timed_out"
        if ending.status or ending.overflowed or _lines(ending.output) != _lines(case.output):
            return "failed"
    return "passed"


def run_unit_tests(jail: Sandbox, chunks: list[str], tests: UnitTests, separate: bool) -> Verdict:
    """`chunks` are run in turn to make the solution. With `separate`, in a sandbox of its own."""
    seal = secrets.token_hex(16)
    with ExitStack() as stack:
        verdict = stack.enter_context(tempfile.TemporaryFile())
        arguments: dict[str, Any] = {
            "tests": tests.source,
            "given": tests.given,
            "entry_point": tests.entry_point,
            "seal": seal,
            "verdict": verdict.fileno(),
        }
        started = []
        with _pipes() as (ours, theirs):
            if separate:
                solving = {"chunks": chunks, "ends": theirs}
                solution = jail.start(["wire", "solution"], solving, descriptors=theirs)
                started.append(stack.enter_context(solution))
            arguments |= {"ends": ours} if separate else {"chunks": chunks}
            descriptors = [verdict.fileno(), *ours]
            checks = jail.start(["wire", "solution", "checks"], arguments, descriptors=descriptors)
            ending_of_tests = stack.enter_context(checks).finish
        ending = ending_of_tests(jail.seconds)
        overflowed = ending.overflowed or any(other.finish(0).overflowed for other in started)
        written = os.pread(verdict.fileno(), 1000, 0).decode(errors="replace")
    if ending.status is None:
        return "timed_out"
    word, _, reason = written.partition(f"{seal} ")[2].partition(" ")
    if word == "broken":
        raise BrokenTests(reason)
    if word == "unused":
        raise BrokenTests("the tests pass without calling the solution")
    return "passed" if word == "passed" and not overflowed else "failed"


@contextmanager
def _pipes() -> Iterator[tuple[list[int], list[int]]]:
    """Each side's ends, to read and to write. Ours must close for either to see the other die."""
    (first_in, first_out), (second_in, second_out) = os.pipe(), os.pipe()
    try:
        yield [first_in, second_out], [second_in, first_out]
    finally:
        for end in (first_in, first_out, second_in, second_out):
            os.close(end)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip("\r\n").rstrip().split("\n")]
