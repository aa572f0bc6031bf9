"""Sending a worker a reward that was passed as an object."""

import sys
import threading
from typing import Any

import cloudpickle

from burnish.plugins.naming import core_of

_ALWAYS_COMPARED = 2**16
"""In bytes. A larger parcel is compared less and less often."""

_registering = threading.Lock()


def serialize_function(function: Any) -> bytes:
    """With the globals that it uses as they are now, which an import would not give."""
    module = sys.modules.get(core_of(function).__module__)
    file = getattr(module, "__file__", None)
    by_value = file and not any(map(file.startswith, {sys.prefix, sys.base_prefix} - {"/", "/usr"}))
    with _registering:
        if not by_value or module.__name__ in cloudpickle.list_registry_pickle_by_value():  # type: ignore[union-attr]
            return cloudpickle.dumps(function)
        cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(function)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


class SerializedFunction:
    """A worker's copy. If a call changes it, the copy no longer stands for the user's object."""

    def __init__(self, wrapped: bytes) -> None:
        self.function = cloudpickle.loads(wrapped)
        self._state = cloudpickle.dumps(self.function)
        self._calls = 0

    def changed(self) -> bool:
        self._calls += 1
        if len(self._state) > _ALWAYS_COMPARED and self._calls.bit_count() > 1:
            return False
        try:
            return cloudpickle.dumps(self.function) != self._state
        except Exception:  # it now holds what cannot be copied
            return True
