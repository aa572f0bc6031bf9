"""Names and pickles the functions that were passed as Python objects, for runs and workers."""

import hashlib
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any, TypeVar

import cloudpickle

from burnish.plugins.finding import Plugin

_METHODS = ("__call__", "reset", "step")
_ALWAYS_COMPARED_BYTES = 2**16

_Description = TypeVar("_Description", bound=Hashable)

_registry_lock = threading.Lock()
_before_runs: dict[Any, Any] = {}
"""Maps the name or fingerprint that a function has after a run to the one that it had before.

They differ if the run changed the function's state, such as a counter.
"""


def name_object(function: Plugin) -> str:
    """Return the `module:name` that stands for `function` in the stored config.

    A lambda has no name, so a digest of its code is used. The arguments of a partial may be
    secrets, so they are hashed too.
    """
    core = unwrap_callable(function)
    name = f"{core.__module__}:{core.__qualname__}"
    if isinstance(function, partial):
        name += f"<partial {_digest((function.args, function.keywords))}>"
    name = name.replace("<lambda>", f"<lambda {code_digest(function)}>")
    return _before_runs.get(name, name)


@contextmanager
def ignoring_own_changes(describe: Callable[[], _Description]) -> Iterator[_Description]:
    """Yield the result of `describe()` as it was before any run in this process.

    `describe` returns a function's name or fingerprint. A reward may keep state, such as a counter
    or a cache. If the run inside this block changes the description, the next run in this process
    gets the original description again.
    """
    found = describe()
    original = _before_runs.get(found, found)
    try:
        yield original
    finally:
        if (after := describe()) != found:
            _before_runs[after] = original


def code_digest(function: Plugin) -> str:
    """Return a short digest of the function's own code. Runs store it, so it must stay stable."""
    core = unwrap_callable(function)
    methods = filter(inspect.isfunction, (getattr(core, name, None) for name in _METHODS))
    parts: list[Any] = list(methods) if inspect.isclass(core) else [core]
    fields = ("__code__", "__defaults__", "__kwdefaults__")
    return _digest([getattr(part, name, None) for part in parts for name in fields])


def unwrap_callable(function: Any) -> Any:
    """Return the function inside partials and decorators, or the class of a callable object."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    return function if hasattr(function, "__qualname__") else type(function)


def serialize_function(function: Any) -> bytes:
    """Pickle `function` for a worker.

    A user's function is pickled by value, with its code and current globals, and not by import
    path.
    """
    module = sys.modules.get(unwrap_callable(function).__module__)
    file = getattr(module, "__file__", None)
    by_value = file and not any(map(file.startswith, {sys.prefix, sys.base_prefix} - {"/", "/usr"}))
    with _registry_lock:
        if not by_value or module.__name__ in cloudpickle.list_registry_pickle_by_value():  # type: ignore[union-attr]
            return cloudpickle.dumps(function)
        cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(function)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


class SerializedFunction:
    """A worker's unpickled copy of a function, which can detect that a call has modified it.

    A modified copy is no longer equivalent to the user's object.
    """

    def __init__(self, pickled: bytes) -> None:
        self.function = cloudpickle.loads(pickled)
        self._state = cloudpickle.dumps(self.function)
        self._calls = 0

    def changed(self) -> bool:
        """Whether the function's state has changed. Call this after each use of the function.

        A large function is compared only after call 1, 2, 4, 8 and so on, to limit the cost.
        """
        self._calls += 1
        if len(self._state) > _ALWAYS_COMPARED_BYTES and self._calls.bit_count() > 1:
            return False
        try:
            return cloudpickle.dumps(self.function) != self._state
        except Exception:  # The function now holds something that cannot be pickled.
            return True


def _digest(value: Any) -> str:
    return hashlib.sha256(_stable_repr(value).encode()).hexdigest()[:8]


def _stable_repr(value: Any) -> str:
    """Like `repr`, but the same in every process: without addresses, and with sets sorted."""
    if isinstance(value, CodeType):
        return _stable_repr((value.co_code, value.co_names, value.co_varnames, value.co_consts))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_stable_repr, value))}]"
    if isinstance(value, dict | set | frozenset):
        return repr(sorted(map(_stable_repr, value.items() if isinstance(value, dict) else value)))
    is_plain = isinstance(value, str | bytes | int | float | None)
    return ascii(value) if is_plain else type(value).__name__
