"""Lets a reward keep its own set-up, such as a slow import, out of a response's time limit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

listeners: list[Callable[[bool], None]] = []
"""Each is told whether the clock runs. A worker adds one."""


@contextmanager
def off_the_clock() -> Iterator[None]:
    for listener in listeners:
        listener(False)
    try:
        yield
    finally:
        for listener in listeners:
            listener(True)
