"""Ctrl-C and SIGTERM, held back until stopping is safe."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class _Terminated(BaseException):
    """Not yet a `SystemExit`, which from a reward function would count as that function's fault."""


_displaced: dict[int, Any] = {}
"""The handlers that ours stand in for."""


def _restore_handlers() -> None:
    while _displaced:
        number, handler = _displaced.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


# A reward may fork a worker, and expects SIGTERM to end it at once.
os.register_at_fork(after_in_child=_restore_handlers)


class SignalHandler:
    """Within this, a signal takes effect only inside `stoppable`, or on leaving.

    Ctrl-C ends as `KeyboardInterrupt`, and SIGTERM as `SystemExit(143)`. A second Ctrl-C takes
    effect at once. Outside the main thread, where Python takes no signals, this does nothing.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._stoppable = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                _displaced[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            _restore_handlers()
        if self._received == signal.SIGTERM and kind in (None, _Terminated):
            raise SystemExit(128 + signal.SIGTERM) from None
        if kind is None:
            self._raise_if_received()

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """For work that can be thrown away."""
        try:
            self._stoppable = True
            self._raise_if_received()
            yield
            self._raise_if_received()  # a bare `except` in a reward may have swallowed it
        finally:
            self._stoppable = False

    def _receive(self, number: int, _: object) -> None:
        insists = number == self._received == signal.SIGINT
        self._received = number
        if self._stoppable or insists:
            self._stoppable = False
            self._raise_if_received()

    def _raise_if_received(self) -> None:
        if self._received is not None:
            raise KeyboardInterrupt if self._received == signal.SIGINT else _Terminated
