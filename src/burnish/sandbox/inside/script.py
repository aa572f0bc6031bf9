"""Runs a program as `python program.py` would."""

import ast
import builtins
import os
import site
import sys
import traceback
from functools import partial
from types import ModuleType
from typing import Any


def main(source: str, echo: bool) -> None:
    """Run `source`. With `echo`, print the value of its last expression, as a notebook does."""
    site.setquit()
    builtins.open = partial(_open, open)
    module = sys.modules["__main__"] = ModuleType("__main__")
    try:
        tree = ast.parse(source, "program.py")
        last = tree.body[-1:] if echo and tree.body and isinstance(tree.body[-1], ast.Expr) else []
        del tree.body[len(tree.body) - len(last) :]
        exec(compile(tree, "program.py", "exec"), vars(module))
        if last:
            exec(compile(ast.Interactive(last), "program.py", "single"), vars(module))
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != "program.py":
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)


def _open(builtin_open: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    """Like `open`, but /dev/stdin and /dev/stdout work although the sandbox has no /proc."""
    number = {"/dev/stdin": 0, "/dev/stdout": 1}.get(file) if isinstance(file, str) else None
    return builtin_open(file if number is None else os.dup(number), *args, **kwargs)
