"""What passes between the loop's process and a worker. Only a run's own processes exchange it."""

import io
import sys
import traceback
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from burnish import errors
from burnish.redaction import redact

held = SimpleNamespace()
"""In a worker, the objects that calls have made there."""


class RpcCall(NamedTuple):
    target: str
    """`module:function`, or a path such as `rank.models.policy.update` from a held object."""
    arguments: tuple[Any, ...]
    keep: str | None = None
    """Hold the result under this name, and do not return it."""
    patient: bool = False
    """Whether it may stand still for long, as in a download, without having hung."""


class RpcFailure(NamedTuple):
    kind: str
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "RpcFailure":
        shown = redact("".join(traceback.format_exception(error)).rstrip())
        ours = isinstance(error, errors.BurnishError)
        return cls(type(error).__name__, str(error), "" if ours else shown[-6000:])

    def as_ours(self) -> errors.BurnishError | None:
        return None if self.traceback else getattr(errors, self.kind)(self.message)


class RpcReply(NamedTuple):
    value: Any
    failure: RpcFailure | None
    logged: list[tuple[int, str]]
    """Since the last reply: each message, after its level."""


class Heartbeat(NamedTuple):
    still: float
    """For how many seconds the main lane has been in one and the same call of a function."""
    stack: str


class WorkerLocation(NamedTuple):
    machine: str
    address: str
    gpus: str


def dumps(value: Any, stand_ins: Mapping[int, str] | None = None) -> bytes:
    """`stand_ins` names, by an object's id, the held one that is to arrive in its place."""
    torch = sys.modules.get("torch")
    tensor = getattr(torch, "Tensor", None)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if stand_ins and id(part) in stand_ins:
                return _held, (stand_ins[id(part)],)
            if type(part) is tensor:  # torch would send all the storage that it is a view of
                return _tensor, (part.numpy(force=True),)
            return super().reducer_override(part)

    buffer = io.BytesIO()
    Pickler(buffer, protocol=4).dump(value)
    return buffer.getvalue()


def _held(name: str) -> Any:
    return getattr(held, name)


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)
