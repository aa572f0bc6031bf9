"""Inspects the user's code without running it, for `fingerprint.py`.

It lists the names that a function's bytecode uses, which works without the function's source. It
also tells the user's own modules from installed packages, and reads the source of the former.
"""

import ast
import dis
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple


class Usage(NamedTuple):
    """The names that a code object uses, with the functions and comprehensions nested in it."""

    global_names: set[str]
    names: set[str]
    """Every global and attribute name that the code mentions."""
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


def is_own_namespace(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a script, a notebook or a module that is not installed."""
    if file := namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None):
        return _is_own_file(str(file))
    top, dot, _ = str(namespace.get("__name__")).partition(".")
    if dot and top in sys.modules:  # such as a part of a C extension
        return is_own_namespace(vars(sys.modules[top]))
    return top not in sys.stdlib_module_names


def imported_sources(name: str, package: str | None, members: tuple[str, ...]) -> dict[str, str]:
    """Dump the syntax trees of the user's modules that `from name import members` would run.

    This is for an import inside a function, which the user may have deferred on purpose. The
    result is keyed by module name, and is the same whether or not the import has happened yet.
    """
    sources: dict[str, str] = {}
    pending = [(name, package, members)]
    while pending:
        for spec in _own_specs(*pending.pop()):
            if spec.name in sources or not str(spec.origin).endswith(".py"):
                continue
            text = Path(str(spec.origin)).read_bytes()
            try:
                tree = ast.parse(text)
            except SyntaxError:  # the import itself reports this
                tree = ast.parse(repr(text))
            sources[spec.name] = ast.dump(tree)
            for node in ast.walk(tree):
                if isinstance(node, ast.Import):
                    pending += [(alias.name, None, ()) for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    relative = "." * node.level + (node.module or "")
                    pending.append((relative, spec.parent, tuple(x.name for x in node.names)))
    return sources


def _own_specs(name: str, package: str | None, members: tuple[str, ...]) -> Iterator[ModuleSpec]:
    """Find the module, its parent packages, and any of `members` that are submodules."""
    try:
        top, *rest = importlib.util.resolve_name(name, package).split(".")
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    places = spec and ([spec.origin] if spec.has_location else spec.submodule_search_locations)
    if not spec or not places or not _is_own_file(str(next(iter(places)))):
        return
    yield spec
    for part in rest:
        if not (spec := _submodule(spec, part)):
            return
        yield spec
    yield from filter(None, (_submodule(spec, member) for member in members))


def _submodule(parent: ModuleSpec, name: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this does not import the parent."""
    found = PathFinder.find_spec(name, list(parent.submodule_search_locations or ()))
    if not found:
        return None
    spec = ModuleSpec(f"{parent.name}.{name}", None, origin=found.origin)
    if found.submodule_search_locations is not None:
        spec.submodule_search_locations = list(found.submodule_search_locations)
    return spec


@cache
def _is_own_file(file: str) -> bool:
    path = Path(file).resolve()
    libraries = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        str(Path(__file__).parents[1]),
    ]
    installed = any(path.is_relative_to(Path(folder).resolve()) for folder in libraries)
    return not installed and not {"site-packages", "dist-packages"} & {*path.parts}
