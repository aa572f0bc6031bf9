"""Running users' `async` functions from plain code."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_making = threading.Lock()
_restart: ContextVar[Callable[[float], object]] = ContextVar("restart_timeout")


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def settled(result: Any) -> Any:
    """`result`, or what it comes to if it must be awaited."""
    if not inspect.isawaitable(result):
        return result
    value, error = _on("users", _outcome(result)).result()
    if error:
        raise error
    return value


def run_apart(work: Coroutine[Any, Any, T]) -> T:
    """For our own coroutines, on a loop that no user's can block."""
    return _on("own", work).result()


def restart_timeout(after: float) -> None:
    """Give the current call of a `AsyncLimiter` its whole time limit again, starting in `after`
    seconds."""
    if restart := _restart.get(None):
        restart(after)


class AsyncLimiter:
    """Awaits so many calls at once, each for so long from when its turn comes.

    The limits are kept on a loop of their own, since a call that blocks would stop its loop's.
    """

    def __init__(self, width: int, seconds: float) -> None:
        self._turns = asyncio.Semaphore(width)
        self._seconds = seconds

    def submit(self, make: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """The future raises `TimeoutError` if the time runs out."""
        return _on("limits", self._watch(make))

    async def _watch(self, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        loop = asyncio.get_running_loop()
        async with self._turns, asyncio.timeout(self._seconds) as limit:

            def reschedule(after: float) -> None:
                with suppress(RuntimeError):  # The call has already ended or timed out.
                    limit.reschedule(loop.time() + after + self._seconds)

            # The call's task inherits this context, although it runs on another loop.
            _restart.set(lambda after: loop.call_soon_threadsafe(reschedule, after))
            return await asyncio.wrap_future(_on("users", make()))


async def _outcome(result: Awaitable[T]) -> tuple[T | None, BaseException | None]:
    try:
        return await result, None
    except (Exception, SystemExit) as error:  # a `SystemExit` would end the loop
        return None, error


def _on(loop: str, work: Coroutine[Any, Any, T]) -> Future[T]:
    with _making:
        return asyncio.run_coroutine_threadsafe(work, _event_loop(loop, os.getpid()))


@cache
def _event_loop(name: str, process: int) -> asyncio.AbstractEventLoop:
    """One for the whole process, since users' clients and locks bind to the first that they meet.

    It has its own thread, because a notebook's is already running a loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"burnish-{name}", daemon=True).start()
    return loop
