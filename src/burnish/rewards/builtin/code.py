"""The `code` reward, which runs a response's program against its task's tests in the sandbox."""

import re
import textwrap
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

from burnish.chat.literals import parse_literal
from burnish.chat.thinking import after_thinking
from burnish.plugins.awaiting import pause_timeout
from burnish.plugins.calling import to_argument_name
from burnish.plugins.options import Sandboxed
from burnish.rewards.builtin import BuiltinReward, fenced_blocks
from burnish.sandbox.testing import Case, UnitTests, run_cases, run_unit_tests
from burnish.types import Grade, Task

_TEST_COLUMNS = ("tests", "test", "test_list", "test_cases", "test_code", "input_output")
_SETUP_COLUMNS = ("test_imports", "test_setup_code", "entry_point")
_DOES_WORK = re.compile(r"\b(?:def |class |input\(|stdin\b)")
_PYTHON = ("python", "python3", "py", "")
_FAILURES = ("no_code", "syntax_error", "wrong_answer", "timeout")
"""The reasons why a response fails. Each is a metric: 1 if that reason applies, and 0 if not."""


class Code(Sandboxed, BuiltinReward):
    """The `code` reward: 1 if the program passes all the unit tests or stdin/stdout cases."""

    score_range = (0, 1)
    column_names: ClassVar[tuple[str, ...]] = (*_TEST_COLUMNS, *_SETUP_COLUMNS)

    separate: bool = True
    """Whether unit tests and the solution run in different sandboxes."""
    partial: bool = False
    """Whether the reward is the share of the tests that pass."""

    def check(self, task: Task) -> None:
        _read_tests(task.columns, task.answer)

    def __call__(
        self, response: str, prompt_text: str, columns: Mapping[str, Any], answer: Any = None
    ) -> Grade:
        tests = _read_tests(columns, answer)
        entry_point = tests.entry_point if isinstance(tests, UnitTests) else None
        text = after_thinking(response, prompt_text) or ""
        program = _extract_program(text, entry_point)
        if not program.strip():
            return Grade(0.0, _failure_metrics("no_code"), extracted="")
        with pause_timeout():  # The sandbox has its own time limit for each run.
            if isinstance(tests, UnitTests):
                chunks = _source_chunks(program, tests)
                score = run_unit_tests(self.sandbox, chunks, tests, self.separate, self.partial)
            else:
                chunks = [program]
                score = run_cases(self.sandbox, program, tests, self.partial)
        if score is None:
            return Grade(0.0, _failure_metrics("timeout"), timed_out=True, extracted=program)
        failure = "wrong_answer" if score < 1 else None
        if not score and not _is_python(chunks[-1]):
            is_prose = program == text and not _DOES_WORK.search(text)
            failure = "no_code" if is_prose else "syntax_error"
        return Grade(score, _failure_metrics(failure), extracted=program)


def _failure_metrics(failure: str | None) -> dict[str, float]:
    return {name: float(name == failure) for name in _FAILURES}


def _extract_program(text: str, entry_point: str | None) -> str:
    """Return the program in a response.

    This is the last Python block that defines the entry point, or else the last one that defines
    anything or reads stdin, or else the last Python block, or else all of the text.
    """
    blocks = [(kind, code) for kind, code in fenced_blocks(text) if kind in _PYTHON]
    marked = [code for kind, code in blocks if kind] or [code for _, code in blocks]
    defining = [code for code in marked if entry_point and _defines(code, entry_point)]
    # Prefer a block that implements something to one that only shows an example call.
    marked = [code for code in marked if _DOES_WORK.search(code)] or marked
    if defining or (marked and not entry_point):
        return textwrap.dedent((defining or marked)[-1])
    return marked[-1] if marked else text


def _defines(code: str, name: str) -> bool:
    pattern = rf"^[ \t]*+(?:def|class) +{re.escape(name)}\b"
    return re.search(pattern, code, re.MULTILINE) is not None


def _source_chunks(program: str, tests: UnitTests) -> list[str]:
    """Return the pieces of source to run in order: the task's starter code, then the program.

    A program that starts indented completes the starter code's function, as in HumanEval.
    """
    if tests.starter_code and program.lstrip("\r\n")[:1] in " \t":
        if _is_python(whole := f"{tests.starter_code.rstrip()}\n{program}"):
            return [whole]
        program = textwrap.dedent(program)
    return [tests.starter_code, program] if _is_python(tests.starter_code) else [program]


def _is_python(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            compile(text, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _read_tests(columns: Mapping[str, Any], answer: Any) -> UnitTests | list[Case]:
    """Read a row's unit tests or stdin/stdout cases. Raises `ValueError` if it has neither."""
    row = {to_argument_name(name): value for name, value in columns.items()}
    found = next((row[name] for name in _TEST_COLUMNS if row.get(name)), answer)
    if isinstance(found, str) and found.lstrip().startswith(("[", "{")):
        found = _parse_cell(found, "its tests")
    if isinstance(found, list) and found and all(isinstance(line, str) for line in found):
        found = "\n".join(found)
    if not isinstance(found, str):
        return _read_cases(found)
    if not re.search(r"assert|raise|fail", found):
        raise ValueError(f"its tests assert nothing: {found!r:.60}")
    imports = _parse_cell(row.get("test_imports") or [], "its `test_imports`")
    setup = [*imports, row.get("test_setup_code") or ""]
    entry_point, prompt = row.get("entry_point") or None, row.get("prompt")
    if entry_point and not str(entry_point).isidentifier():
        raise ValueError(f"its `entry_point` should be a plain name, not {entry_point!r:.60}")
    is_code = isinstance(prompt, str) and entry_point and _defines(prompt, entry_point)
    is_code = is_code and (_is_python(str(prompt)) or _is_python(f"{prompt}".rstrip() + " pass"))
    return UnitTests("\n".join([*setup, found]), str(prompt) if is_code else "", entry_point)


def _parse_cell(value: Any, subject: str) -> Any:
    """Parse a list or an object that a table's cell holds as text."""
    try:
        return parse_literal(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"the text of {subject} {error}") from None


def _read_cases(found: Any) -> list[Case]:
    if isinstance(found, dict) and found.get("fn_name"):
        raise ValueError("its cases call a function (`fn_name`): write them as assertions")
    try:
        if isinstance(found, dict):
            pairs = list(zip(found["inputs"], found["outputs"], strict=True))
        else:
            pairs = [
                (case["stdin"], case["stdout"])
                if "stdin" in case
                else (case["input"], case["output"])
                for case in found
            ]
    except (KeyError, TypeError, ValueError):
        pairs = []
    if not pairs or any(part is None for pair in pairs for part in pair):
        raise ValueError(
            "it needs a `tests` column: Python that asserts, or a list of {input, output}"
        )
    return [Case(*map(_as_text, pair)) for pair in pairs]


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) + "\n" if isinstance(value, list) else str(value)
