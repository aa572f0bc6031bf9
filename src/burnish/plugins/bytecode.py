"""What a function's bytecode reads and imports. It works without the function's source."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class Usage(NamedTuple):
    """The names that a code object uses, with the functions and comprehensions nested in it."""

    global_names: set[str]
    names: set[str]
    """Every global and attribute name."""
    imports: list[tuple[str, tuple[str, ...]]]
    """Each module, with leading dots if it is relative, and the names imported from it."""


@lru_cache(maxsize=4096)
def analyze(code: CodeType) -> Usage:
    """List the names that `code` uses, and its imports."""
    usage = Usage(set(), set(), [])
    for each in _nested(code):
        instructions = [x for x in dis.get_instructions(each) if x.opname != "EXTENDED_ARG"]
        usage.names.update(each.co_names)
        for index, instruction in enumerate(instructions):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                usage.global_names.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                level, members = (x.argval for x in instructions[index - 2 : index])
                usage.imports.append(("." * level + instruction.argval, members or ()))
    return usage


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
