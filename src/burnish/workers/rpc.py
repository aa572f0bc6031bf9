"""Typed remote calls: the messages between the driver and a worker, and how they are pickled.

A call is built from the function itself, so mypy checks its name, its arguments and its result:

    worker.call(rpc(os.getpid))
    ranks.call_all(LEARNER.create(LearnerWorker, spec, rank, algorithm))
    ranks.call_all(LEARNER.rpc(LearnerWorker.snapshot, "policy"))

Functions are pickled by reference, so a worker imports only the modules that it is asked to use.
Unpickling is safe here because only a run's own processes exchange these messages.
"""

import io
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import cloudpickle

from burnish import errors
from burnish.errors import BurnishError
from burnish.redaction import redact

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_objects: dict[str, Any] = {}
"""In a worker, the object behind each `WorkerObject`, by name."""


@dataclass(frozen=True)
class RpcCall(Generic[R]):
    """A call for a worker to run, with a result of type `R`. Build one with `rpc`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    store_as: str | None = None
    """If set, the worker keeps the result as the `WorkerObject` of this name, and returns None."""

    def run(self) -> Any:
        result = self.function(*self.args, **self.kwargs)
        if self.store_as is None:
            return result
        _objects[self.store_as] = result
        return None


def rpc(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> RpcCall[R]:
    """Describe the call `function(*args, **kwargs)`, to be sent to a worker."""
    return RpcCall(function, args, kwargs)


@dataclass(frozen=True)
class WorkerObject(Generic[T]):
    """A typed name for an object that lives in a worker. Each worker has its own instance."""

    name: str

    def create(self, factory: Callable[P, T], /, *args: P.args, **kw: P.kwargs) -> RpcCall[None]:
        """Describe a call that runs `factory` in a worker, and keeps the result under this name."""
        return RpcCall(factory, args, kw, store_as=self.name)

    def rpc(
        self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> RpcCall[R]:
        """Describe a call of a method, given as `Class.method`, on the worker's object.

        The worker looks the method up by name, so an override in a subclass runs.
        """
        return rpc(methodcaller(method.__name__, *args, **kwargs), self)

    def register(self, instance: T) -> None:
        """In a worker, make an existing `instance` the object that this name refers to."""
        _objects[self.name] = instance

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle this name so that a worker unpickles it as the object that it refers to."""
        return _find_object, (self.name,)


Substitutes = Mapping[int, WorkerObject[Any]]
"""Maps the `id` of a driver object to the worker object that replaces it in a pickled call."""


class RpcFailure(NamedTuple):
    """An exception that a call raised, as plain text that can always be pickled."""

    kind: str
    message: str
    traceback: str
    """The formatted traceback. It is empty for a `BurnishError`, whose message is enough."""

    @classmethod
    def of(cls, error: BaseException) -> "RpcFailure":
        shown = redact("".join(traceback.format_exception(error)).rstrip())
        if not isinstance(error, BurnishError):
            return cls(type(error).__name__, str(error), shown[-6000:])
        # The driver raises it again, so name the nearest class that it can find in `errors`.
        kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        return cls(kind.__name__, str(error), "")


class RpcReply(NamedTuple):
    """A worker's answer to one call."""

    value: Any
    failure: RpcFailure | None
    log_records: list[tuple[int, str]]
    """The level and text of each message that the worker has logged since its last reply."""


def dumps(value: Any, substitutes: Substitutes | None = None) -> bytes:
    """Pickle a call or a reply. Plain tensors travel as NumPy arrays, and arrive on the CPU."""
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            if substitutes and id(item) in substitutes:
                return _find_object, (substitutes[id(item)].name,)
            if type(item) is tensor_type:  # For a view, torch would send the whole storage.
                return _rebuild_tensor, (item.numpy(force=True),)
            return super().reducer_override(item)

    buffer = io.BytesIO()
    Pickler(buffer, protocol=4).dump(value)
    return buffer.getvalue()


def _find_object(name: str) -> Any:
    return _objects[name]


def _rebuild_tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)
