"""The solution's side of unit tests."""

import os
import sys
from types import ModuleType
from typing import Any

from burnish.sandbox.inside.wire import Link


def load(chunks: list[str]) -> dict[str, Any]:
    module = sys.modules["solution"] = ModuleType("solution")
    for chunk in chunks:
        exec(compile(chunk, "solution.py", "exec", dont_inherit=True), vars(module))
    return vars(module)


def main(chunks: list[str], ends: list[int]) -> None:
    link = Link(ends, guarded=False, on_loss=lambda: os._exit(0))
    wanted = link.receive()
    names = load(chunks)
    link.send("value", {name: names[name] for name in wanted if name in names})
    link.receive()
