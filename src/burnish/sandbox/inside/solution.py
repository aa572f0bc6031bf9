"""The solution's side of a unit-test run. It loads the solution and serves calls to it."""

import os
import sys
from types import ModuleType
from typing import Any

from burnish.sandbox.inside.wire import Link


def load(chunks: list[str]) -> dict[str, Any]:
    """Execute `chunks` in order as the module `solution`, and return its globals."""
    module = sys.modules["solution"] = ModuleType("solution")
    for chunk in chunks:
        exec(compile(chunk, "solution.py", "exec", dont_inherit=True), vars(module))
    return vars(module)


def main(chunks: list[str], ends: list[int]) -> None:
    """Send the tests the names that they request, then serve calls until the pipe closes."""
    link = Link(ends, guarded=False, on_loss=lambda: os._exit(0))
    wanted = link.receive()
    names = load(chunks)
    link.send("value", {name: names[name] for name in wanted if name in names})
    link.receive()
