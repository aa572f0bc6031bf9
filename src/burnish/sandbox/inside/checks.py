"""The process that runs the unit tests and writes the verdict."""

import ast
import builtins
import importlib
import inspect
import os
import site
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from burnish.sandbox.inside.solution import load
from burnish.sandbox.inside.tally import COUNTER_NAME, Tally, count_assertions
from burnish.sandbox.inside.wire import Connection, Remote

_IN_ONE_PROCESS = frozenset(
    "asyncio contextlib.redirect_stdout mock.patch sys.stdin sys.stdout unittest.mock.patch".split()
)


def main(
    tests: str,
    starter_code: str,
    entry_point: str | None,
    partial: bool,
    token: str,
    verdict: int,
    pipe_fds: list[int] | None = None,
    chunks: list[str] | None = None,
) -> None:
    """Run `tests`, and write `token` and the outcome to the file descriptor `verdict`.

    If `pipe_fds` is given, the solution runs in another process, and `pipe_fds` are the read and
    write descriptors of the pipes to it. Otherwise the solution's source, `chunks`, runs in this
    process.
    """

    def conclude(word: str, reason: str = "") -> NoReturn:
        os.write(verdict, f"{token} {word} {reason}".encode(errors="replace"))
        os._exit(0)

    try:
        tree = ast.parse(tests, "tests.py")
    except (SyntaxError, ValueError) as error:
        conclude("broken", f"the tests are not Python: {error}")
    if pipe_fds and (feature := _needs_one_process(tree)):
        conclude("broken", f"the tests use {feature}, which needs the option separate=false")
    defines_check = any(getattr(node, "name", "") == "check" for node in tree.body)
    if defines_check and not entry_point and "check" not in _called_names(tree):
        conclude("broken", "the tests define `check`, and the row has no `entry_point` to give it")
    site.setquit()
    module = sys.modules["__main__"] = ModuleType("__main__")
    names = vars(module)
    with suppress(Exception):
        exec(starter_code, names)
    names.pop(entry_point or "", None)
    wanted = _names_from_solution(tree, names, entry_point)
    connection = None
    if pipe_fds:
        connection = Connection(pipe_fds, is_test_side=True, on_loss=lambda: conclude("failed"))
    try:
        if connection:
            connection.send("value", wanted)
        solution_names = connection.receive() if connection else load(chunks or [])
        taken = {name: solution_names[name] for name in wanted if name in solution_names}
        if entry_point and entry_point not in taken:
            conclude("failed")
    except BaseException:
        conclude("failed")
    names.update(taken)
    sys.modules["solution"] = ModuleType("solution")
    vars(sys.modules["solution"]).update(taken)
    tally = Tally(partial)
    if partial:
        names[COUNTER_NAME] = tally.count
        count_assertions(tree)
    try:
        _run_tests(tree, names, entry_point, tally, may_exit=connection is not None)
        score = tally.score
    except BaseException as error:
        if (
            isinstance(error, ModuleNotFoundError)
            and connection
            and error is not connection.relayed
        ):
            conclude("broken", f"the tests import `{error.name}`; see the option `packages`")
        score = 0.0
    if connection and connection.unsendable:
        what = f"the tests pass a `{connection.unsendable}`"
        conclude("broken", f"{what}, which needs the option separate=false")
    never_called = score == 1 and connection and not connection.request_count
    if never_called and all(isinstance(x, Remote) for x in taken.values()):
        conclude("unused")
    conclude("scored", str(score))


def _names_from_solution(
    tree: ast.Module, names: dict[str, Any], entry_point: str | None
) -> list[str]:
    """List the names that the tests take from the solution.

    The solution may not replace a built-in such as `abs`, or a standard module such as `math`.
    """
    used = {entry_point} if entry_point else set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            used.add(node.id)
        elif isinstance(node, ast.ImportFrom) and node.module == "solution":
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            if node.value.id == "solution":
                used.add(node.attr)
            elif node.value.id in sys.stdlib_module_names and node.value.id != entry_point:
                with suppress(ImportError):
                    names.setdefault(node.value.id, importlib.import_module(node.value.id))
    taken = names.keys() | vars(builtins).keys() - {entry_point}
    return sorted(used - taken)


def _needs_one_process(tree: ast.Module) -> str | None:
    """Name a feature of the tests that only works with the solution in the same process, if any."""
    if used := _IN_ONE_PROCESS & _qualified_names(tree):
        return f"`{min(used)}`"
    for node in ast.walk(tree):
        if isinstance(node, ast.AsyncFunctionDef):
            return "`async`"
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            other = node.comparators[0]
            name = other.id if isinstance(other, ast.Name) else ""
            if name.islower() and name not in vars(builtins):
                return "`is` between objects"
    return None


def _qualified_names(tree: ast.Module) -> set[str]:
    """Return the dotted names that the code may refer to, after resolving its imports."""
    imported: dict[str, str] = {}
    star_prefixes = [""]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {x.asname: x.name for x in node.names if x.asname}
        elif isinstance(node, ast.ImportFrom):
            imported |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
            star_prefixes += [f"{node.module}." for x in node.names if x.name == "*"]

    def resolve(node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            return f"{resolve(node.value)}.{node.attr}"
        return imported.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    return {prefix + name for name in map(resolve, ast.walk(tree)) for prefix in star_prefixes}


def _called_names(tree: ast.Module) -> set[str]:
    return {getattr(n.func, "id", "") for n in ast.walk(tree) if isinstance(n, ast.Call)}


def _run_tests(
    tree: ast.Module, names: dict[str, Any], entry_point: str | None, tally: Tally, may_exit: bool
) -> None:
    """Execute the test file, then run the test functions and classes that it only defines.

    The results are counted in `tally`. With `may_exit`, a successful `SystemExit` is not a failure.
    That is safe only if the solution runs in another process, and so cannot be the one that raised
    it.
    """
    if "unittest" in ast.dump(tree):
        import unittest

        unittest.main = lambda *_, **__: None  # type: ignore[assignment]
    try:
        exec(compile(tree, "tests.py", "exec", dont_inherit=True), names)
    except SystemExit as exit_request:
        if exit_request.code or not may_exit:
            raise
    called = _called_names(tree)
    for node in tree.body:
        name = getattr(node, "name", "")
        found = names.get(name)
        if isinstance(found, type):
            _run_class(found, tally)
        elif not inspect.isfunction(found) or name in called:
            continue
        elif name == "check" and entry_point:
            _await_if_needed(found(names[entry_point]))
        elif name.startswith("test"):
            with tally.count():
                _await_if_needed(found())


def _run_class(kind: type, tally: Tally) -> None:
    if (unittest := sys.modules.get("unittest")) and issubclass(kind, unittest.TestCase):
        result = unittest.TestResult()
        suite = unittest.defaultTestLoader.loadTestsFromTestCase(kind)
        suite.run(result)
        problems = [test for test, _ in result.failures + result.errors]
        problems += result.unexpectedSuccesses
        # Several subtests of one method may fail, and a failed `setUpClass` runs no method.
        failed = len({getattr(test, "test_case", test).id() for test in problems})
        total = suite.countTestCases()
        tally.add(max(result.testsRun - failed, 0) if failed else total, total)
        return
    for name in dir(kind) if kind.__name__.startswith("Test") else []:
        if name.startswith("test"):
            with tally.count():
                case = kind()
                if setup := getattr(case, "setup_method", None):
                    setup(*[getattr(case, name)][: len(inspect.signature(setup).parameters)])
                _await_if_needed(getattr(case, name)())


def _await_if_needed(result: Any) -> None:
    """Run `result` if it is the coroutine of an async test."""
    if inspect.iscoroutine(result):
        import asyncio

        asyncio.run(result)
