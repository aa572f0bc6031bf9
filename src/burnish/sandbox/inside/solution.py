"""The process that loads a model's solution, and serves the unit tests' calls to it."""

import os
import sys
from types import ModuleType
from typing import Any

from burnish.sandbox.inside.wire import Connection


def load(chunks: list[str]) -> dict[str, Any]:
    """Execute `chunks` in order as the module `solution`, and return its globals."""
    module = sys.modules["solution"] = ModuleType("solution")
    for chunk in chunks:
        exec(compile(chunk, "solution.py", "exec", dont_inherit=True), vars(module))
    return vars(module)


def main(chunks: list[str], pipe_fds: list[int]) -> None:
    """Load the solution, send the tests the objects that they ask for, and serve their calls."""
    connection = Connection(pipe_fds, is_test_side=False, on_loss=lambda: os._exit(0))
    wanted = connection.receive()
    names = load(chunks)
    connection.send("value", {name: names[name] for name in wanted if name in names})
    connection.receive()
