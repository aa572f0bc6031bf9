"""Remote calls between the solution's process and the tests' process.

Plain data is copied, and arrives as its built-in type. Any other object stays where it is, and the
other side gets a `Remote` proxy. So none of the solution's code runs in the tests' process, not
even an `__eq__`.
"""

import builtins
import json
import numbers
import operator
import os
from collections import Counter, deque, namedtuple
from collections.abc import Callable, ItemsView, Iterator, KeysView
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, NoReturn

_CONTAINERS: dict[str, Any] = {k.__name__: k for k in (list, tuple, set, frozenset, deque)}
_FROM_STRING: dict[str, Any] = {kind.__name__: kind for kind in (complex, Decimal, Fraction)}
_FROM_ISO_FORMAT: dict[str, Any] = {kind.__name__: kind for kind in (datetime, date, time)}
_FROM_PARTS: dict[str, Callable[[list[Any]], Any]] = {
    **_CONTAINERS,
    "dict": dict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "keys": lambda keys: dict.fromkeys(keys).keys(),
    "items": lambda pairs: dict(pairs).items(),
    "range": lambda parts: range(*parts),
    "timedelta": lambda parts: timedelta(*parts),
    "named": lambda pairs: namedtuple("Tuple", dict(pairs), rename=True)(*dict(pairs).values()),
}
_OBJECT_OPERATIONS = (
    "getattr setattr iter next len getitem setitem delitem bool str repr hash".split()
)
_BINARY_OPERATIONS = "eq ne lt le gt ge add sub mul truediv".split()
"""Operators that are forwarded only between two proxies. Otherwise a solution's `__eq__` could
claim to equal any expected value."""


class Unsendable(BaseException):
    """The tests tried to pass the solution an object that can be neither copied nor proxied."""


class Remote:
    """A proxy for an object in the other process."""

    def __init__(self, connection: "Connection", number: int) -> None:
        # These names hide the remote object's attributes, so `_connection` would be too common.
        vars(self).update(_rpc=connection, _number=number)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the remote object, and copy back its changes to list, dict and set arguments."""
        result, changed = self._rpc.request("call", self, args, kwargs)
        for local, remote in zip((*args, *kwargs.values()), changed, strict=True):
            if isinstance(local, list):
                local[:] = remote
            elif isinstance(local, dict | set):
                local.clear()
                local.update(remote)
        return result

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and self._rpc.request("isinstance", value, self)

    def __contains__(self, item: Any) -> bool:
        """Test membership in this process if the object is iterable.

        The solution's own `__contains__` could return True for anything.
        """
        if self._rpc.request("hasattr", self, "__iter__"):
            return item in list(self)
        return self._rpc.request("contains", self, item)

    def __enter__(self) -> Any:
        return self._rpc.request("getattr", self, "__enter__")()

    def __exit__(self, *_: object) -> None:
        """Call the remote `__exit__` without the exception, so it cannot hide a failed assert."""
        self._rpc.request("getattr", self, "__exit__")(None, None, None)

    def __getattr__(self, name: str) -> Any:
        return self._rpc.request("getattr", self, name)


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Remote, *operands: Any) -> Any:
        if name in _BINARY_OPERATIONS and not isinstance(operands[0], Remote):
            return NotImplemented
        return self._rpc.request(name, self, *operands)

    return method


for _name in (*_OBJECT_OPERATIONS, *_BINARY_OPERATIONS):
    setattr(Remote, f"__{_name}__", _forwarded(_name))


class Connection:
    """One end of the connection between the tests and the solution: JSON lines over two pipes."""

    def __init__(
        self, pipe_fds: list[int], is_test_side: bool, on_loss: Callable[[], NoReturn]
    ) -> None:
        """`is_test_side` marks the tests' side, which exposes only functions and iterators.

        `on_loss` is called if the other side dies or sends something invalid.
        """
        self._reader, self._writer = os.fdopen(pipe_fds[0], "rb"), os.fdopen(pipe_fds[1], "wb")
        self._is_test_side = is_test_side
        self._on_loss = on_loss
        self._exported: dict[int, Any] = {}
        self._proxies: dict[int, Any] = {}
        self.request_count = 0
        self.unsendable: str | None = None
        """The name of a type that the tests could not send to the solution. It is recorded here
        because the tests may catch the `Unsendable` exception."""
        self.relayed: BaseException | None = None
        """The last exception that came from the other side."""

    def request(self, operation: str, *operands: Any) -> Any:
        """Perform `operation` in the other process. Returns its result, or raises its error."""
        self.request_count += 1
        self.send(operation, operands)
        try:
            return self.receive()
        except StopIteration as error:
            if operation == "next":
                raise
            # Any other `StopIteration` would silently end a `map` in the tests, and skip the
            # remaining assertions.
            raise RuntimeError("StopIteration") from error

    def send(self, kind: str, value: Any) -> None:
        line = json.dumps([kind, self._encode(value)]).encode()
        try:
            self._writer.write(line + b"\n")
            self._writer.flush()
        except OSError:
            self._on_loss()

    def receive(self) -> Any:
        """Return the next value from the other side, serving its requests in the meantime."""
        while True:
            try:
                kind, encoded = json.loads(self._reader.readline())
                value = self._decode(encoded)
                error = value[0](*value[1:]) if kind == "raised" else None
            except Exception:
                self._on_loss()
            if kind == "value":
                return value
            if kind == "raised":
                self.relayed = error if isinstance(error, Exception) else RuntimeError()
                raise self.relayed
            self._serve(kind, value)

    def _serve(self, operation: str, operands: Any) -> None:
        if self._is_test_side and operation not in ("call", "iter", "next"):
            self.send("raised", [AttributeError, "only calls reach the tests' objects"])
            return
        try:
            if operation == "call":
                function, args, kwargs = operands
                result = function(*args, **kwargs)
                given = (*args, *kwargs.values())
                value: Any = result, [x if isinstance(x, list | dict | set) else 0 for x in given]
            else:
                function = getattr(builtins, operation, None) or getattr(operator, operation)
                value = function(*operands)
            self.send("value", value)
        except Exception as error:
            kind = ValueError if isinstance(error, UnicodeError) else type(error)
            self.send("raised", [kind, str(error)])

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Remote):
            return ["yours", value._number]
        if isinstance(value, bool | float | str | None):
            return value
        if isinstance(value, numbers.Integral):
            return ["int", hex(int(value))]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if isinstance(value, dict):
            tag = "counter" if isinstance(value, Counter) else "dict"
            return [tag, *map(self._encode, value.items())]
        if isinstance(value, KeysView | ItemsView):
            return ["keys" if isinstance(value, KeysView) else "items", *map(self._encode, value)]
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return ["named", *map(self._encode, value._asdict().items())]
        if isinstance(value, timedelta):
            return ["timedelta", value.days, value.seconds, value.microseconds]
        for name, kind in _FROM_ISO_FORMAT.items():
            if isinstance(value, kind):
                return [name, value.isoformat()]
        if isinstance(value, range):
            return ["range", *map(self._encode, (value.start, value.stop, value.step))]
        for name, kind in _CONTAINERS.items():
            if isinstance(value, kind):
                return [name, *map(self._encode, value)]
        for name, kind in _FROM_STRING.items():
            if isinstance(value, kind):
                return [name, str(value)]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return self._encode(value.tolist())
        return self._export(value)

    def _export(self, value: Any) -> list[Any]:
        """Encode a reference to a local object, for the other side to make a proxy from."""
        if self._is_test_side and not (callable(value) or isinstance(value, Iterator)):
            self.unsendable = type(value).__name__
            raise Unsendable
        self._exported[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            if value.__module__ == "builtins":
                return ["error", 0, value.__name__, None]
            base = next(base for base in value.__mro__[1:] if issubclass(base, Exception))
            return ["error", id(value), value.__name__, self._export(base)]
        return ["mine", id(value)]

    def _decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        tag, *parts = encoded
        if tag == "int":
            return int(parts[0], 16)
        if tag == "bytes":
            return bytes.fromhex(parts[0])
        if tag in _FROM_STRING:
            return _FROM_STRING[tag](parts[0])
        if tag == "yours":
            return self._exported[parts[0]]
        if tag == "mine":
            return self._proxies.setdefault(parts[0], Remote(self, parts[0]))
        if tag == "error":
            return self._error_class(*parts)
        if tag in _FROM_ISO_FORMAT:
            return _FROM_ISO_FORMAT[tag].fromisoformat(parts[0])
        return _FROM_PARTS[tag]([self._decode(part) for part in parts])

    def _error_class(self, number: int, name: str, base: Any) -> type[Exception]:
        """Create a local class for a remote exception, so that `except` and `assertRaises` work."""
        found = getattr(builtins, name) if base is None else self._decode(base)
        if not (isinstance(found, type) and issubclass(found, Exception)):
            raise TypeError(name)
        return found if base is None else self._proxies.setdefault(number, type(name, (found,), {}))
