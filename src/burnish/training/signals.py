"""Defers Ctrl-C and SIGTERM until it is safe to stop training."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class _Terminated(BaseException):
    """The exception that SIGTERM raises, until `SignalHandler` converts it to `SystemExit`.

    Raising `SystemExit` directly would not work, because it is caught as a reward function's
    failure.
    """


_previous_handlers: dict[int, Any] = {}
"""The signal handlers that ours replaced, by signal number."""


def _restore_handlers() -> None:
    while _previous_handlers:
        number, handler = _previous_handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


# A reward function may fork a worker, and expects SIGTERM to end that worker immediately.
os.register_at_fork(after_in_child=_restore_handlers)


class SignalHandler:
    """A context in which a signal takes effect only inside `stoppable`, or on exit.

    Ctrl-C raises `KeyboardInterrupt`, and SIGTERM raises `SystemExit(143)`. A second Ctrl-C takes
    effect immediately. Outside the main thread, where Python delivers no signals, this does
    nothing.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._stoppable = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                _previous_handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            _restore_handlers()
        if kind is _Terminated or (kind is None and self._received == signal.SIGTERM):
            raise SystemExit(128 + signal.SIGTERM) from None
        if kind is None:
            self._raise_if_received()

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Let signals interrupt the block. Use it only for work that can be discarded."""
        try:
            self._stoppable = True
            self._raise_if_received()
            yield
            # A bare `except` in a reward function may have caught the signal's exception.
            self._raise_if_received()
        finally:
            self._stoppable = False

    def _receive(self, number: int, _: object) -> None:
        is_second_interrupt = number == self._received == signal.SIGINT
        self._received = number
        if self._stoppable or is_second_interrupt:
            self._stoppable = False
            self._raise_if_received()

    def _raise_if_received(self) -> None:
        if self._received is not None:
            raise KeyboardInterrupt if self._received == signal.SIGINT else _Terminated
