"""Calls between a solution's process and its tests'.

Plain data is copied, as its built-in type. Anything else stays where it is, and the other side
gets a `Remote`. So no code of the solution's runs beside the tests, not even an `__eq__`.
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
_SPELLED: dict[str, Any] = {kind.__name__: kind for kind in (complex, Decimal, Fraction)}
_DATED: dict[str, Any] = {kind.__name__: kind for kind in (datetime, date, time)}
_BUILT: dict[str, Callable[[list[Any]], Any]] = {
    **_CONTAINERS,
    "dict": dict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "keys": lambda keys: dict.fromkeys(keys).keys(),
    "items": lambda pairs: dict(pairs).items(),
    "range": lambda parts: range(*parts),
    "timedelta": lambda parts: timedelta(*parts),
    "named": lambda pairs: namedtuple("Tuple", dict(pairs), rename=True)(*dict(pairs).values()),
}
_ALONE = "getattr setattr iter next len getitem setitem delitem bool str repr hash".split()
_PAIRED = "eq ne lt le gt ge add sub mul truediv".split()
"""Only between two remotes: against plain data, a solution could answer whatever passes."""


class Unsendable(BaseException):
    pass


class Remote:
    def __init__(self, link: "Link", number: int) -> None:
        vars(self).update(_link=link, _number=number)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result, changed = self._link.ask("call", self, args, kwargs)
        for ours, theirs in zip((*args, *kwargs.values()), changed, strict=True):
            if isinstance(ours, list):
                ours[:] = theirs
            elif isinstance(ours, dict | set):
                ours.clear()
                ours.update(theirs)
        return result

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and self._link.ask("isinstance", value, self)

    def __contains__(self, item: Any) -> bool:
        """What can list its items is not taken at its word."""
        if self._link.ask("hasattr", self, "__iter__"):
            return item in list(self)
        return self._link.ask("contains", self, item)

    def __enter__(self) -> Any:
        return self._link.ask("getattr", self, "__enter__")()

    def __exit__(self, *_: object) -> None:
        """It hears of no exception, so it cannot swallow a failed assertion."""
        self._link.ask("getattr", self, "__exit__")(None, None, None)

    def __getattr__(self, name: str) -> Any:
        return self._link.ask("getattr", self, name)


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Remote, *operands: Any) -> Any:
        if name in _PAIRED and not isinstance(operands[0], Remote):
            return NotImplemented
        return self._link.ask(name, self, *operands)

    return method


for _name in (*_ALONE, *_PAIRED):
    setattr(Remote, f"__{_name}__", _forwarded(_name))


class Link:
    def __init__(self, ends: list[int], guarded: bool, on_loss: Callable[[], NoReturn]) -> None:
        """The `guarded` side is the tests'. It lends only functions and iterators."""
        self._reader, self._writer = os.fdopen(ends[0], "rb"), os.fdopen(ends[1], "wb")
        self._guarded = guarded
        self._on_loss = on_loss
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Any] = {}
        self.asked = 0
        self.unsendable: str | None = None
        """The type of what the tests tried to send. They may have caught the exception."""
        self.relayed: BaseException | None = None
        """The last exception that came from the other side."""

    def ask(self, operation: str, *operands: Any) -> Any:
        self.asked += 1
        self.send(operation, operands)
        try:
            return self.receive()
        except StopIteration as error:
            if operation == "next":
                raise
            raise RuntimeError("StopIteration") from error  # it would end a `map` of checks

    def send(self, kind: str, value: Any) -> None:
        line = json.dumps([kind, self._encode(value)]).encode()
        try:
            self._writer.write(line + b"\n")
            self._writer.flush()
        except OSError:
            self._on_loss()

    def receive(self) -> Any:
        """The next value. Until it comes, this does what the other side asks."""
        while True:
            try:
                kind, coded = json.loads(self._reader.readline())
                value = self._decode(coded)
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
        if self._guarded and operation not in ("call", "iter", "next"):
            self.send("raised", [AttributeError, "only calls reach the tests' objects"])
            return
        try:
            if operation == "call":
                function, args, kwargs = operands
                result = function(*args, **kwargs)
                given = (*args, *kwargs.values())
                value: Any = result, [x if isinstance(x, list | dict | set) else 0 for x in given]
            else:
                value = (getattr(builtins, operation, None) or getattr(operator, operation))(
                    *operands
                )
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
            return [
                "counter" if isinstance(value, Counter) else "dict",
                *map(self._encode, value.items()),
            ]
        if isinstance(value, KeysView | ItemsView):
            return ["keys" if isinstance(value, KeysView) else "items", *map(self._encode, value)]
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return ["named", *map(self._encode, value._asdict().items())]
        if isinstance(value, timedelta):
            return ["timedelta", value.days, value.seconds, value.microseconds]
        for name, kind in _DATED.items():
            if isinstance(value, kind):
                return [name, value.isoformat()]
        if isinstance(value, range):
            return ["range", *map(self._encode, (value.start, value.stop, value.step))]
        for name, kind in _CONTAINERS.items():
            if isinstance(value, kind):
                return [name, *map(self._encode, value)]
        for name, kind in _SPELLED.items():
            if isinstance(value, kind):
                return [name, str(value)]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return self._encode(value.tolist())
        return self._lend(value)

    def _lend(self, value: Any) -> list[Any]:
        if self._guarded and not (callable(value) or isinstance(value, Iterator)):
            self.unsendable = type(value).__name__
            raise Unsendable
        self._lent[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            if value.__module__ == "builtins":
                return ["error", 0, value.__name__, None]
            base = next(base for base in value.__mro__[1:] if issubclass(base, Exception))
            return ["error", id(value), value.__name__, self._lend(base)]
        return ["mine", id(value)]

    def _decode(self, coded: Any) -> Any:
        if not isinstance(coded, list):
            return coded
        tag, *parts = coded
        if tag == "int":
            return int(parts[0], 16)
        if tag == "bytes":
            return bytes.fromhex(parts[0])
        if tag in _SPELLED:
            return _SPELLED[tag](parts[0])
        if tag == "yours":
            return self._lent[parts[0]]
        if tag == "mine":
            return self._borrowed.setdefault(parts[0], Remote(self, parts[0]))
        if tag == "error":
            return self._error_class(*parts)
        if tag in _DATED:
            return _DATED[tag].fromisoformat(parts[0])
        return _BUILT[tag]([self._decode(part) for part in parts])

    def _error_class(self, number: int, name: str, base: Any) -> type[Exception]:
        """A class of our own, so that `except` and `assertRaises` work."""
        found = getattr(builtins, name) if base is None else self._decode(base)
        if not (isinstance(found, type) and issubclass(found, Exception)):
            raise TypeError(name)
        return (
            found if base is None else self._borrowed.setdefault(number, type(name, (found,), {}))
        )
