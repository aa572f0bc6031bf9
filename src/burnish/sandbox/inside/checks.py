"""The tests' side of unit tests. Only this writes a verdict, and only once they have all run."""

import ast
import builtins
import importlib
import inspect
import os
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from burnish.sandbox.inside.solution import load
from burnish.sandbox.inside.wire import Link, Remote, Unsendable


def main(
    tests: str,
    given: str,
    entry_point: str | None,
    seal: str,
    verdict: int,
    ends: list[int] | None = None,
    chunks: list[str] | None = None,
) -> None:
    """The solution is behind `ends`, or else is `chunks`. `given` is the task's own code."""

    def conclude(word: str, reason: str = "") -> NoReturn:
        os.write(verdict, f"{seal} {word} {reason}".encode(errors="replace"))
        os._exit(0)

    try:
        tree = ast.parse(tests, "tests.py")
    except (SyntaxError, ValueError) as error:
        conclude("broken", f"the tests are not Python: {error}")
    module = sys.modules["__main__"] = ModuleType("__main__")
    names = vars(module)
    with suppress(Exception):
        exec(given, names)
    names.pop(entry_point or "", None)
    wanted = _wanted(tree, names, entry_point)
    link = Link(ends, guarded=True, on_loss=lambda: conclude("failed")) if ends else None
    try:
        if link:
            link.send("value", wanted)
        theirs = link.receive() if link else load(chunks or [])
        taken = {name: theirs[name] for name in wanted if name in theirs}
        if entry_point and entry_point not in taken:
            conclude("failed")
    except BaseException:
        conclude("failed")
    names.update(taken)
    sys.modules["solution"] = ModuleType("solution")
    vars(sys.modules["solution"]).update(taken)
    try:
        passed = _run(tree, names, entry_point)
    except Unsendable as error:
        conclude("broken", f"the tests pass a `{error}`, which needs the option separate=false")
    except ModuleNotFoundError as error:
        if link and error is not link.relayed:
            conclude("broken", f"the tests import `{error.name}`; see the option `packages`")
        conclude("failed")
    except BaseException:
        conclude("failed")
    if passed and link and not link.asked and all(isinstance(x, Remote) for x in taken.values()):
        conclude("unused")
    conclude("passed" if passed else "failed")


def _wanted(tree: ast.Module, names: dict[str, Any], entry_point: str | None) -> list[str]:
    """What the tests take from the solution. It may not replace `abs`, or stand in for `math`."""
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


def _run(tree: ast.Module, names: dict[str, Any], entry_point: str | None) -> bool:
    """The file, then what it only defines: `check`, test functions and test cases."""
    mentioned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if "unittest" in ast.dump(tree):
        import unittest

        unittest.main = lambda *_, **__: None  # type: ignore[assignment]
    exec(compile(tree, "tests.py", "exec", dont_inherit=True), names)
    for node in tree.body:
        name = getattr(node, "name", "")
        found = names.get(name)
        if isinstance(found, type):
            if not _run_class(found):
                return False
        elif not inspect.isfunction(found) or name in mentioned:
            continue
        elif name == "check" and entry_point:
            found(names[entry_point])
        elif name.startswith("test"):
            found()
    return True


def _run_class(kind: type) -> bool:
    if (unittest := sys.modules.get("unittest")) and issubclass(kind, unittest.TestCase):
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(result)
        return result.wasSuccessful()
    if kind.__name__.startswith("Test"):
        for name in dir(kind):
            if name.startswith("test"):
                getattr(kind(), name)()
    return True
