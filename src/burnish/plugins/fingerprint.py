"""A digest of everything that decides what a user's function, class or callable object returns.

It covers the code and every value that the code can reach: defaults, closures, globals, a partial's
arguments, an object's attributes, and the same for the user's own helpers. Installed packages are
known by name only. State that the code itself writes, such as a counter or a cache, is left out.
The digest does not depend on addresses, hash seeds, comments or where a file is.
"""

import dataclasses
import hashlib
import inspect
import json
import os
import re
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial, partialmethod
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import psutil
from pydantic import BaseModel

from burnish.plugins.bytecode import Write, analyze
from burnish.plugins.own_code import imported_sources, is_own_namespace
from burnish.redaction import is_distinctive, is_secret, is_secret_variable, strip_credentials

_MAX_DEPTH = 100
_LARGE_CONTAINER = 1000
_MAX_TENSOR_VALUES = 2**16
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "__setstate__", "model_post_init")
_CALLED_FROM_OUTSIDE = ("reset", "step", "close", "forward")
_CONTAINERS = (list, dict, set, deque, bytearray)
_VALUE_TYPES = frozenset(
    "builtins.bytearray builtins.complex builtins.ellipsis builtins.range builtins.slice "
    "datetime.date datetime.timedelta decimal.Decimal fractions.Fraction operator.attrgetter "
    "operator.itemgetter torch.dtype".split()
)
"""Their `repr` is their value."""
_RECORD_TYPES = ("argparse.Namespace", "string.Template", "types.SimpleNamespace")
_INTERNAL = re.compile(r"__\w+__|_abc_impl")


def fingerprint(*values: Any, module: str | None = None) -> str:
    """The SHA-256 digest of `values`. `module` counts as the user's own even if installed."""
    walker = _Walker(module)
    # One function can read what another, found later, writes. So repeat until nothing is new.
    while True:
        known = walker.count_findings()
        digest = _digest([walker.walk(values)])
        if walker.count_findings() == known:
            return digest


class _Walker:
    """Describes a graph of objects as text, while it learns which of them are mutable state."""

    def __init__(self, module: str | None) -> None:
        self._own_module = module
        self._temporary = re.compile(rf"^{re.escape(tempfile.gettempdir())}/[^/]+")
        variables = os.environ.items()
        self._secrets = [
            x for name, x in variables if is_secret_variable(name) and is_distinctive(x)
        ]
        self._process_start = psutil.Process().create_time() - 1
        self._names: set[str] = set()
        """Every global and attribute name in the code reached so far."""
        self._called: set[str] = set(_CALLED_FROM_OUTSIDE)
        """The same, but only in code that can run after construction."""
        self._assigned: set[tuple[int, str]] = set()
        """Variables that the code assigns, by the id of their globals or closure cell."""
        self._attribute_writes: dict[str, set[Write]] = {}
        self._mutated: dict[int, set[Any]] = {}
        """The keys that the code changes in each container, by its id. None stands for all."""
        self._seen: dict[tuple[int, bool], tuple[Any, str]] = {}
        self._depth = 0

    def count_findings(self) -> int:
        groups = [*self._attribute_writes.values(), *self._mutated.values()]
        return len(self._names) + len(self._called) + len(self._assigned) + sum(map(len, groups))

    def walk(self, values: Iterable[Any]) -> str:
        self._seen.clear()
        return _digest(map(self._describe, values))

    def _describe(self, value: Any, runs: bool = True) -> str:
        """`runs` is false for a method that nothing calls during training."""
        if issubclass(type(value), str | PurePath):
            return self._text(str(value))
        if type(value) is float and self._process_start <= value <= time.time():
            return "<timestamp>"
        if value is None or type(value) in (bool, float, bytes):
            return repr(value)
        if type(value) is int:
            return hex(value)  # `repr` refuses very long ones
        if (key := (id(value), runs)) not in self._seen:
            self._seen[key] = value, "<cycle>"  # holding the value keeps its id from being reused
            if self._depth < _MAX_DEPTH:
                self._depth += 1
                with suppress(Exception):  # a proxy or a lazy object may raise on any access
                    self._seen[key] = value, _digest(self._parts(value, runs))
                self._depth -= 1
        return self._seen[key][1]

    def _text(self, text: str) -> str:
        """Without what differs between two starts of one program: keys and temporary folders."""
        for secret in self._secrets:
            text = text.replace(secret, "<secret>")
        text = strip_credentials(text) if "://" in text else text
        return ascii(self._temporary.sub("<temporary>", text))

    def _parts(self, value: Any, runs: bool) -> list[str]:
        if isinstance(value, FunctionType):
            return self._function(value, runs)
        if isinstance(value, CodeType):
            shape = (value.co_code, value.co_names, value.co_varnames, value.co_freevars)
            return [ascii(shape), *map(self._describe, value.co_consts)]
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, MethodType):
            return [self._describe(value.__func__), self._describe(value.__self__)]
        if isinstance(value, BuiltinMethodType):
            owner = value.__self__
            if value.__name__ in ("append", "add", "update", "extend", "setdefault", "pop"):
                self._note_mutation(owner, None)
            return [value.__name__, self._describe(owner)]
        if isinstance(value, partial | partialmethod):
            return self._partial(value)
        if isinstance(value, property):
            return [self._describe(each, runs) for each in (value.fget, value.fset)]
        if isinstance(value, cached_property):
            return [self._describe(value.func, runs)]
        if isinstance(value, staticmethod | classmethod):
            return [self._describe(value.__func__, runs)]
        return [self._describe(type(value)), *self._contents(value), *self._object(value)]

    def _function(self, function: FunctionType, runs: bool) -> list[str]:
        code, namespace = function.__code__, function.__globals__
        usage, own = analyze(code), self._is_own(namespace)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        positional = reversed(code.co_varnames[: code.co_argcount])
        variables = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        variables |= function.__kwdefaults__ or {}
        for name, cell in cells.items():
            with suppress(ValueError):  # the cell is still empty
                variables[name] = cell.cell_contents
        constructor = function.__name__ in _CONSTRUCTORS
        if own:
            self._names |= usage.names
            self._called |= usage.names if runs and not constructor else set()
        for write in usage.writes if runs else ():
            if write.scope == "attribute":
                if own and not (constructor and write.on_self):
                    self._attribute_writes.setdefault(write.name, set()).add(write)
            elif write.in_place:
                holder = namespace if write.scope == "global" else variables
                self._note_mutation(holder.get(write.name), write.key)
            elif write.scope == "global":
                self._assigned.add((id(namespace), write.name))
            elif write.name in cells:
                self._assigned.add((id(cells[write.name]), write.name))
        variables = {n: x for n, x in variables.items() if not self._is_assigned(cells.get(n), n)}
        if not own:  # a decorator or a factory from a library holds the user's arguments
            closure = {name: value for name, value in variables.items() if name in cells}
            library = str(namespace.get("__name__")).partition(".")[0]
            return [library, code.co_qualname, *self._named(closure), *self._wrapped(function)]
        package = namespace.get("__package__")
        imports = [imported_sources(name, package, members) for name, members in usage.imports]
        return [
            self._describe(code),
            *self._named(variables),
            *self._globals(namespace, usage.global_names, everything="globals" in usage.names),
            *self._attributes(vars(function)),
            *(ascii(sorted(sources.items())) for sources in imports),
        ]

    def _partial(self, bound: partial[Any] | partialmethod[Any]) -> list[str]:
        arguments = {str(number): value for number, value in enumerate(bound.args)}
        with suppress(AttributeError, TypeError, ValueError):  # it is not a Python function
            named = inspect.signature(bound.func).bind_partial(*bound.args, **bound.keywords)
            for write in analyze(inspect.unwrap(bound.func).__code__).writes:
                if write.scope == "variable" and write.in_place:
                    self._note_mutation(named.arguments.get(write.name), write.key)
        return [self._describe(bound.func), *self._named(arguments | bound.keywords)]

    def _module(self, module: ModuleType) -> list[str]:
        namespace = vars(module)
        if not self._is_own(namespace):
            return [module.__name__]
        members = self._without_assigned_attributes(namespace, on_self=False)
        return self._globals(namespace, self._names, "getattr" in self._names, among=members)

    def _globals(
        self,
        namespace: Mapping[str, Any],
        names: set[str],
        everything: bool,
        among: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """With `everything`, code looks names up at run time, so it may call any function."""
        return self._named(
            {
                name: value
                for name, value in list((namespace if among is None else among).items())
                if (name in names or (everything and isinstance(value, FunctionType)))
                and not _INTERNAL.fullmatch(name)
                and not self._is_assigned(namespace, name)
            }
        )

    def _class(self, kind: type) -> list[str]:
        if not self._is_own_class(kind):
            return [_library_name(kind)]
        parts = [kind.__qualname__, *map(self._describe, kind.__bases__)]
        if issubclass(kind, BaseModel):  # pydantic moves defaults out of the class
            fields = kind.model_fields.items()
            parts += self._named({n: (x.default, x.default_factory) for n, x in fields})
        members = self._without_assigned_attributes(vars(kind), on_self=False)
        for name, member in sorted(members.items()):
            if not _INTERNAL.fullmatch(name):
                parts += self._named({name: member}, runs=name in self._called)
            elif isinstance(member, FunctionType | staticmethod | classmethod):
                parts += self._named({name: member})
        return parts

    def _contents(self, value: Any) -> list[str]:
        """What a container, an array or another plain value holds."""
        changed = self._mutated.get(id(value), set())
        if changed and (None in changed or not isinstance(value, dict)):
            return []
        if not changed and type(value) in (dict, list, tuple) and len(value) > _LARGE_CONTAINER:
            with suppress(TypeError, ValueError):  # a table of plain values is much faster this way
                return [json.dumps(value, sort_keys=True)]
        if isinstance(value, dict) or _library_name(type(value)) == "builtins.mappingproxy":
            keys = sorted(((self._describe(k), k) for k in list(value)), key=lambda pair: pair[0])
            return [f"{text}:{self._item(k, value[k])}" for text, k in keys if k not in changed]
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
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch and isinstance(value, torch.nn.Module):
            return self._named(value.state_dict())
        if torch and isinstance(value, torch.Tensor):
            if value.is_meta or value.layout != torch.strided:
                return [str(value.shape)]
            sample = value.detach().flatten()[:: 1 + value.numel() // _MAX_TENSOR_VALUES]
            data = sample.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            return [str(value.shape), hashlib.sha256(data.numpy()).hexdigest()]
        if numpy and _is_array(value):
            array = numpy.asarray(value)
            if array.dtype.hasobject:
                return [self._describe(array.tolist())]
            return [str(array.shape), hashlib.sha256(array.tobytes()).hexdigest()]
        return []

    def _object(self, value: Any) -> list[str]:
        """An object's attributes. Those of a library's clients, locks and files are left out."""
        kind = type(value)
        if isinstance(value, BaseModel):
            return self._attributes(dict(value))
        if isinstance(value, Enum) or not (
            self._is_own_class(kind)
            or dataclasses.is_dataclass(kind)
            or _library_name(kind) in _RECORD_TYPES
        ):
            return self._wrapped(value)
        state = object.__getstate__(value)  # its `__dict__`, or that and its slots
        groups = state if isinstance(state, tuple) else (state,)
        attributes: dict[str, Any] = {}
        for group in filter(None, groups):
            attributes |= group
        cached = {n for n in attributes if isinstance(getattr(kind, n, None), cached_property)}
        return self._attributes({n: x for n, x in attributes.items() if n not in cached})

    def _wrapped(self, value: Any) -> list[str]:
        """The function inside a library's decorator, such as `functools.cache`."""
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        return [self._describe(wrapped)] if wrapped is not None else []

    def _attributes(self, attributes: Mapping[str, Any]) -> list[str]:
        return self._named(self._without_assigned_attributes(attributes, on_self=True))

    def _without_assigned_attributes(
        self, attributes: Mapping[str, Any], on_self: bool
    ) -> dict[str, Any]:
        """`on_self` is false for a class or a module, which `self.name = value` does not change."""
        kept = dict(attributes)
        for name in kept.keys() & self._attribute_writes.keys():
            for write in self._attribute_writes[name]:
                if write.in_place:
                    self._note_mutation(attributes[name], write.key)
                elif on_self or not write.on_self:
                    kept.pop(name, None)
        return kept

    def _named(self, values: Mapping[str, Any], runs: bool = True) -> list[str]:
        return [f"{name}={self._item(name, values[name], runs)}" for name in sorted(values)]

    def _item(self, name: Any, value: Any, runs: bool = True) -> str:
        """A rotated API key does not make another reward, but a game's new secret word does."""
        texts = isinstance(value, str) and isinstance(name, str)
        if texts and is_secret(name, value) and is_distinctive(value):
            return "<secret>"
        return self._describe(value, runs)

    def _note_mutation(self, container: Any, key: Any) -> None:
        if isinstance(container, _CONTAINERS) or _is_array(container):
            self._mutated.setdefault(id(container), set()).add(key)

    def _is_assigned(self, holder: object, name: str) -> bool:
        return (id(holder), name) in self._assigned

    def _is_own(self, namespace: Mapping[str, Any]) -> bool:
        return namespace.get("__name__") == self._own_module or is_own_namespace(namespace)

    def _is_own_class(self, kind: type) -> bool:
        if module := sys.modules.get(kind.__module__):
            return self._is_own(vars(module))
        return any(isinstance(member, FunctionType) for member in vars(kind).values())


def _is_array(value: Any) -> bool:
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    return library in ("numpy", "pandas", "torch") and hasattr(kind, "__array__")


def _library_name(kind: type) -> str:
    """Without its submodule, which an upgrade of the library may change."""
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()
