"""Pickles functions that were passed as Python objects, to send them to worker processes."""

import sys
import threading
from typing import Any

import cloudpickle

from burnish.plugins.naming import unwrap_callable

_ALWAYS_COMPARED_BYTES = 2**16
"""A pickle of up to this size is checked for changes after every call."""

_registry_lock = threading.Lock()


def serialize_function(function: Any) -> bytes:
    """Pickle `function` with the current values of its globals, which an import would not give."""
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
        # The function now holds something that cannot be pickled.
        except Exception:
            return True
