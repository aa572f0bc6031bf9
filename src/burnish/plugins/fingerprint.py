"""Fingerprints a user's function, class or callable object, to detect a change on resume.

The digest covers the code and every value that the code can reach: defaults, closures, globals, a
partial's arguments, an object's attributes, and the same for the user's own helpers. Installed
packages are identified by name only. The digest does not depend on memory addresses, comments or
file locations.

State such as a counter or a cache is covered too, so take the digest before calling the code.
Digests are stored in `run.json`, so a change to the text that is hashed breaks stored runs.
"""

import ast
import dataclasses
import dis
import hashlib
import importlib.util
import inspect
import json
import logging
import re
import site
import sys
import sysconfig
import types
import uuid
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, lru_cache, partial, partialmethod
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path, PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel

from burnish.plugins.per_process import find_per_process_globals, names_in
from burnish.redaction import is_credential, secret_variables

log = logging.getLogger(__name__)

_MAX_DEPTH = 50
_LARGE_CONTAINER = 1000
_MAX_TENSOR_VALUES = 2**16
_VALUE_TYPES = frozenset(
    "builtins.bytearray builtins.complex builtins.ellipsis builtins.range builtins.slice "
    "datetime.date datetime.datetime datetime.time datetime.timedelta decimal.Decimal "
    "fractions.Fraction operator.attrgetter operator.itemgetter torch.dtype".split()
)
"""Types whose `repr` fully describes their value."""
_RECORD_TYPES = frozenset(
    "argparse.Namespace collections.ChainMap collections.UserDict collections.UserList "
    "collections.UserString numpy.vectorize string.Template types.SimpleNamespace".split()
)
"""Library types whose attributes fully describe their value."""
_INTERNAL = re.compile(r"__\w+__|_abc_impl")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*):[^\s/@]+@")


class Fingerprint(NamedTuple):
    """The hash of a user's function, with shorter hashes that show which part of it has changed."""

    digest: str
    by_name: tuple[tuple[str, str], ...]
    """A hash of four hex digits for each variable, attribute and function, by its name. It is short
    so that it cannot reveal the value."""


def fingerprint(*values: Any, module: str | None = None) -> Fingerprint:
    """Hash functions and all that they use. `module` is read as user code, even if installed."""
    names: set[str] = set()
    # Only the module members that the code names are hashed, and a function that is visited later
    # may name more of them. So repeat the walk until it finds no new name.
    while True:
        known = len(names)
        found = _Walker(module, names).walk(values)
        if len(names) == known:
            return found


class _Walker:
    """Visits every object that some functions refer to, and describes each as text to be hashed."""

    def __init__(self, module: str | None, names: set[str]) -> None:
        self._own_module = module
        self._names = names
        """Every global and attribute name in the code reached so far."""
        self._credentials = [x for name, x in secret_variables().items() if is_credential(name, x)]
        self._seen: dict[int, tuple[Any, str]] = {}
        self._by_name: dict[str, set[str]] = defaultdict(set)
        self._pending: list[Any] = []
        self._depth = 0

    def walk(self, values: Iterable[Any]) -> Fingerprint:
        parts = list(map(self._describe, values))
        for value in self._pending:  # the list grows during the loop
            parts.append(self._inspect(value))
        by_name = ((name, _digest(sorted(texts))[:4]) for name, texts in self._by_name.items())
        return Fingerprint(_digest(parts), tuple(sorted(by_name)))

    def _describe(self, value: Any) -> str:
        """Return a literal for a simple value, and a cached digest for any other object."""
        if issubclass(type(value), str | PurePath):
            return self._text(str(value))
        if value is None or type(value) in (bool, float, bytes):
            return repr(value)
        if type(value) is int:
            return hex(value)  # `repr` raises an error for a very long integer.
        if id(value) not in self._seen:
            # Keep a reference to the value, so that no other object can reuse its id.
            self._seen[id(value)] = value, "<cycle>"
            if self._depth < _MAX_DEPTH:
                self._seen[id(value)] = value, self._inspect(value)
            else:  # describe it later, to stay within the recursion limit
                self._seen[id(value)] = value, f"<pending {len(self._pending)}>"
                self._pending.append(value)
        return self._seen[id(value)][1]

    def _inspect(self, value: Any) -> str:
        """Hash an object. An unreadable one gets a random digest, so it counts as changed."""
        self._depth += 1
        try:
            return _digest(self._parts(value))
        except Exception as error:  # a proxy or a lazy object may raise on any access
            problem = f"a `{type(value).__name__}` that your code uses ({type(error).__name__})"
            log.warning("Cannot fingerprint %s, so a resume will treat it as changed.", problem)
            return uuid.uuid4().hex
        finally:
            self._depth -= 1

    def _text(self, text: str) -> str:
        """Describe a string without its credentials, since a rotated key changes no result."""
        for credential in self._credentials:
            text = text.replace(credential, "<credential>")
        return ascii(_URL_PASSWORD.sub(r"\1@", text))

    def _parts(self, value: Any) -> list[str]:
        """List the strings that are hashed to make an object's digest."""
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CodeType):
            shape = (value.co_code, value.co_names, value.co_varnames, value.co_freevars)
            return [ascii(shape), *map(self._describe, value.co_consts)]
        if isinstance(value, ModuleType):
            if not self._is_own(vars(value)):
                return [value.__name__]
            return self._globals(vars(value), self._names, "getattr" in self._names)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, MethodType):
            return [self._describe(value.__func__), self._describe(value.__self__)]
        if isinstance(value, BuiltinMethodType):
            return [value.__name__, self._describe(value.__self__)]
        if isinstance(value, partial | partialmethod):
            return [*map(self._describe, (value.func, *value.args)), *self._named(value.keywords)]
        if isinstance(value, property):
            return [self._describe(value.fget), self._describe(value.fset)]
        if isinstance(value, cached_property):
            return [self._describe(value.func)]
        if isinstance(value, staticmethod | classmethod):
            return [self._describe(value.__func__)]
        return [self._describe(type(value)), *self._contents(value), *self._object(value)]

    def _function(self, function: FunctionType) -> list[str]:
        code, namespace = function.__code__, function.__globals__
        closure = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is still empty
                closure[name] = cell.cell_contents
        if not self._is_own(namespace):  # A library's closure may hold the user's values.
            library = str(namespace.get("__name__")).partition(".")[0]
            return [library, code.co_qualname, *self._named(closure), *self._wrapped(function)]
        usage, package = _find_usage(code), namespace.get("__package__")
        self._names |= usage.names
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        sources = {code.co_qualname: self._describe(code)}
        for name, members in usage.imports:
            sources |= _imported_sources(name, package, members)
        for name, source in sources.items():
            self._by_name[name].add(source)
        return [
            *sources.values(),
            *self._named(defaults | (function.__kwdefaults__ or {}) | closure),
            *self._globals(namespace, usage.global_names, everything="globals" in usage.names),
            *self._named(vars(function)),
        ]

    def _globals(self, namespace: dict[str, Any], names: set[str], everything: bool) -> list[str]:
        """Describe the globals in `names`.

        Set `everything` if the code calls `globals()`, and so may use any name. All functions, and
        all public numbers and strings, are then described too.
        """

        def is_used(name: str, value: Any) -> bool:
            constant = type(value) in (bool, int, float, str) and not name.startswith("_")
            return name in names or (everything and (constant or type(value) is FunctionType))

        used = {name: x for name, x in list(namespace.items()) if is_used(name, x)}
        # For a global such as a timestamp, hash its expression and the variables in it.
        expressions = find_per_process_globals(namespace) if used else {}
        for name, expression in reversed(expressions.items()):
            if name in used:
                used = {x: namespace[x] for x in names_in(expression) & namespace.keys()} | used
                used[name] = ast.unparse(expression)
                self._names |= {
                    x.attr for x in ast.walk(expression) if isinstance(x, ast.Attribute)
                }
        return self._named({name: x for name, x in used.items() if not _INTERNAL.fullmatch(name)})

    def _class(self, kind: type) -> list[str]:
        if not self._is_own_class(kind):
            return [_library_name(kind)]
        parts = [kind.__qualname__, *map(self._describe, kind.__bases__)]
        if issubclass(kind, BaseModel):  # pydantic moves defaults out of the class
            fields = kind.model_fields.items()
            parts += self._named({n: (x.default, x.default_factory) for n, x in fields})
        members = {
            name: member
            for name, member in vars(kind).items()
            if not _INTERNAL.fullmatch(name)
            or isinstance(member, FunctionType | staticmethod | classmethod)
        }
        return parts + self._named(members)

    def _contents(self, value: Any) -> list[str]:
        """Describe what a container, an array or another plain value holds."""
        if type(value) in (dict, list, tuple) and len(value) > _LARGE_CONTAINER:
            with suppress(TypeError, ValueError):  # JSON is much faster for plain values.
                return [json.dumps(value)]
        if isinstance(value, dict | types.MappingProxyType):
            # The items are not sorted, because the user's code may depend on their order.
            items = [f"{self._describe(k)}:{self._item(k, x)}" for k, x in list(value.items())]
            factory = value.default_factory if isinstance(value, defaultdict) else None
            return [*items, self._describe(factory)]
        if isinstance(value, list | tuple | deque):
            return list(map(self._describe, list(value)))
        if isinstance(value, set | frozenset):
            return sorted(map(self._describe, list(value)))
        if isinstance(value, re.Pattern):
            return [ascii((value.pattern, value.flags))]
        if isinstance(value, Enum):
            return [str(value.name), self._describe(value.value)]
        if isinstance(value, bytes | int | float) or _library_name(type(value)) in _VALUE_TYPES:
            return [repr(value)]
        return self._array(value)

    def _array(self, value: Any) -> list[str]:
        """Describe a torch module, a tensor or an array. A large tensor is only sampled."""
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch and isinstance(value, torch.nn.Module):
            return self._named(value.state_dict())
        if torch and isinstance(value, torch.Tensor):
            if value.is_meta or value.layout != torch.strided:
                return [str(value.shape)]
            sample = value.detach().flatten()[:: 1 + value.numel() // _MAX_TENSOR_VALUES]
            data = sample.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            return [str(value.shape), hashlib.sha256(data.numpy()).hexdigest()]
        library = _library_name(type(value)).partition(".")[0]
        if numpy and library in ("numpy", "pandas", "torch") and hasattr(type(value), "__array__"):
            array = numpy.asarray(value)
            labels = [self._describe(list(axis)) for axis in getattr(value, "axes", ())]  # pandas
            if array.dtype.hasobject:
                return [*labels, self._describe(array.tolist())]
            return [*labels, str(array.shape), hashlib.sha256(array.tobytes()).hexdigest()]
        return []

    def _object(self, value: Any) -> list[str]:
        """Describe an object's attributes, except those of a library's clients, locks and files."""
        kind = type(value)
        if isinstance(value, BaseModel):
            return self._named(dict(value))
        if isinstance(value, Enum) or not (
            self._is_own_class(kind)
            or dataclasses.is_dataclass(kind)
            or _library_name(kind) in _RECORD_TYPES
        ):
            return self._wrapped(value)
        state = object.__getstate__(value)  # its `__dict__`, or that and its slots
        groups = state if isinstance(state, tuple) else (state,)
        return self._named({name: x for group in filter(None, groups) for name, x in group.items()})

    def _wrapped(self, value: Any) -> list[str]:
        """Describe the function inside a library's decorator, such as `functools.cache`."""
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        return [self._describe(wrapped)] if wrapped is not None else []

    def _named(self, values: Mapping[str, Any]) -> list[str]:
        """Describe variables or attributes as `name=text`, and record each for `by_name`."""
        parts = []
        for name, value in sorted(values.items(), key=lambda item: str(item[0])):
            parts.append(f"{name}={(text := self._item(name, value))}")
            # Skip functions, or every function that reads a changed variable would be reported too.
            if not issubclass(type(value), FunctionType | ModuleType | type):
                self._by_name[str(name)].add(text)
        return parts

    def _item(self, name: Any, value: Any) -> str:
        """Describe a named value, hiding it if it looks like a credential."""
        is_text = type(name) is str and type(value) is str
        # Names such as `password` are still hashed, since the value may be a guessing game's
        # answer.
        if is_text and is_credential(name, value) and "pass" not in name.lower():
            return "<credential>"
        return self._describe(value)

    def _is_own(self, namespace: Mapping[str, Any]) -> bool:
        return namespace.get("__name__") == self._own_module or _is_own_namespace(namespace)

    def _is_own_class(self, kind: type) -> bool:
        if module := sys.modules.get(kind.__module__):
            return self._is_own(vars(module))
        return any(isinstance(member, FunctionType) for member in vars(kind).values())


def _library_name(kind: type) -> str:
    """Name a type by its top-level package, since an upgrade may move it between submodules."""
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()


class _Usage(NamedTuple):
    """The globals, attributes and imports that a function uses, including its nested functions."""

    global_names: set[str]
    names: set[str]
    """Every global and attribute name that the code mentions."""
    imports: list[tuple[str, tuple[str, ...]]]
    """Each module, with leading dots if it is relative, and the names imported from it."""


@lru_cache(maxsize=4096)
def _find_usage(code: CodeType) -> _Usage:
    """List the names and imports in the bytecode, which works without the function's source."""
    global_names, names, imports = set(), set(code.co_names), []
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, members = (x.argval for x in instructions[index - 2 : index])
            imports.append(("." * level + instruction.argval, members or ()))
    for nested in (_find_usage(x) for x in code.co_consts if isinstance(x, CodeType)):
        global_names |= nested.global_names
        names |= nested.names
        imports += nested.imports
    return _Usage(global_names, names, imports)


def _is_own_namespace(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a script, a notebook or a module that is not installed."""
    if file := namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None):
        return _is_own_file(str(file))
    top, dot, _ = str(namespace.get("__name__")).partition(".")
    if dot and top in sys.modules:  # such as a part of a C extension
        return _is_own_namespace(vars(sys.modules[top]))
    return top not in sys.stdlib_module_names


def _imported_sources(name: str, package: str | None, members: tuple[str, ...]) -> dict[str, str]:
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
    """Yield the import specs of a user's module `name` and of its parent packages.

    Any of the imported `members` that is a submodule is included too.
    """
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
    """Find a submodule's spec. Unlike `importlib.util.find_spec`, do not import `parent`."""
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
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), Path(__file__).parents[1]]
    installed = any(path.is_relative_to(Path(str(folder)).resolve()) for folder in libraries)
    return not installed and not {"site-packages", "dist-packages"} & {*path.parts}
