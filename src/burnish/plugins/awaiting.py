"""Runs coroutines from synchronous code, on background event loops.

There are three loops: one for users' coroutines, one for Burnish's own, and one for timeouts. So a
user's coroutine that blocks cannot stall the other two.
"""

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

_loop_lock = threading.Lock()
_restart: ContextVar[Callable[[float], object]] = ContextVar("restart_timeout")


def is_async(function: Callable[..., Any]) -> bool:
    """Whether `function` is an `async def` function, or an object with an async `__call__`."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def await_if_needed(result: Any) -> Any:
    """Return `result`, first awaiting it on the users' event loop if it is awaitable."""
    if not inspect.isawaitable(result):
        return result
    value, error = _submit_to("users", _capture_outcome(result)).result()
    if error:
        raise error
    return value


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run one of Burnish's own coroutines to completion, on a loop that user code cannot block."""
    return _submit_to("own", coroutine).result()


def restart_timeout(after: float) -> None:
    """Restart the timeout of the current `AsyncLimiter` call, `after` seconds from now."""
    if restart := _restart.get(None):
        restart(after)


class AsyncLimiter:
    """Runs at most `width` coroutines at once, each with a timeout of `seconds`.

    Time in the queue does not count. The limits are enforced on a separate event loop, because a
    coroutine that blocks would also stop the timers of its own loop.
    """

    def __init__(self, width: int, seconds: float) -> None:
        self._semaphore = asyncio.Semaphore(width)
        self._seconds = seconds

    def submit(self, make: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """Queue the coroutine that `make` creates. The future raises `TimeoutError` on timeout."""
        return _submit_to("limits", self._run_with_limits(make))

    async def _run_with_limits(self, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        loop = asyncio.get_running_loop()
        async with self._semaphore, asyncio.timeout(self._seconds) as limit:

            def reschedule(after: float) -> None:
                with suppress(RuntimeError):  # The call has already ended or timed out.
                    limit.reschedule(loop.time() + after + self._seconds)

            # The call's task inherits this context, although it runs on another loop.
            _restart.set(lambda after: loop.call_soon_threadsafe(reschedule, after))
            return await asyncio.wrap_future(_submit_to("users", make()))


async def _capture_outcome(result: Awaitable[T]) -> tuple[T | None, BaseException | None]:
    try:
        return await result, None
    # An uncaught `SystemExit` would stop the event loop.
    except (Exception, SystemExit) as error:
        return None, error


def _submit_to(loop: str, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Submit `coroutine` to the background loop named `loop`."""
    with _loop_lock:
        return asyncio.run_coroutine_threadsafe(coroutine, _event_loop(loop, os.getpid()))


@cache
def _event_loop(name: str, process: int) -> asyncio.AbstractEventLoop:
    """Return the loop called `name`, starting it on first use. `process` renews it after a fork.

    It lasts as long as the process, because users' clients and locks bind to the first loop that
    they run on. It has its own thread, because a notebook's main thread already runs a loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"burnish-{name}", daemon=True).start()
    return loop
