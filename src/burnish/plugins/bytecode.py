"""What a function's bytecode reads, writes and imports. It works without the function's source."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple

Scope = Literal["global", "variable", "attribute"]

_MUTATING_METHODS = frozenset(
    "add append appendleft clear discard extend insert move_to_end pop popitem popleft remove "
    "setdefault update".split()
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")


class Write(NamedTuple):
    """An assignment to a name, or a change in place to the container that the name holds."""

    scope: Scope
    name: str
    in_place: bool = False
    key: Any = None
    """The one item that changes, as in `stats["calls"] += 1`. None if it may be any."""
    on_self: bool = False


class Usage(NamedTuple):
    """Of a code object, and of the functions and comprehensions nested in it."""

    global_names: set[str]
    names: set[str]
    """Every global and attribute name."""
    writes: list[Write]
    imports: list[tuple[str, tuple[str, ...]]]
    """Each module, with leading dots if it is relative, and the names imported from it."""


@lru_cache(maxsize=4096)
def analyze(code: CodeType) -> Usage:
    """List the names that `code` uses, the state that it writes, and its imports."""
    usage = Usage(set(), set(), [], [])
    for each in _nested(code):
        instructions = [x for x in dis.get_instructions(each) if x.opname != "EXTENDED_ARG"]
        usage.names.update(each.co_names)
        for index, instruction in enumerate(instructions):
            if instruction.opname in _GLOBAL_LOADS:
                usage.global_names.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                level, members = (x.argval for x in instructions[index - 2 : index])
                usage.imports.append(("." * level + instruction.argval, members or ()))
            elif write := _find_write(instructions, index):
                usage.writes.append(write)
    return usage


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _find_write(instructions: Sequence[dis.Instruction], index: int) -> Write | None:
    operation, name = instructions[index].opname, instructions[index].argval
    if operation in ("STORE_GLOBAL", "STORE_DEREF"):
        return Write("global" if operation == "STORE_GLOBAL" else "variable", name)
    mutates = operation in _ATTRIBUTE_LOADS and name in _MUTATING_METHODS
    if not mutates and operation not in ("STORE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR"):
        return None
    # In `a.b[key] = value`, the loads of `a` and `a.b` start at the same column as the store.
    start = _start(instructions[index])
    loads = [
        n for n in range(index) if _start(instructions[n]) == start and _scope(instructions[n])
    ]
    on_self = not loads or instructions[loads[0]].argval == "self"
    if operation == "STORE_ATTR":
        return Write("attribute", name, on_self=on_self)
    if not loads:
        return None
    target, following, *_ = instructions[loads[-1] : index + 1]
    subscript = instructions[min(loads[-1] + 2, index)]
    is_item = following.opname == "LOAD_CONST" and _start(subscript) == start
    scope = _scope(target) or "variable"
    return Write(scope, target.argval, True, following.argval if is_item else None, on_self)


def _scope(load: dis.Instruction) -> Scope | None:
    if load.opname in _ATTRIBUTE_LOADS:
        return "attribute"
    if load.opname in _GLOBAL_LOADS:
        return "global"
    return "variable" if load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) else None


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset
