"""Waits for the user's code, with timeouts that leave out time in a queue or in a slow import.

Coroutines run on three background event loops: one for the user's coroutines, one for Burnish's
own, and one for timeouts. So a user's coroutine that blocks cannot stall the other two loops.
"""

import asyncio
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1
"""The minimum interval between checks of a `Clock`. A paused clock must be checked repeatedly."""

_thread = threading.local()
_loop_lock = threading.Lock()
_restart: ContextVar[Callable[[float], object]] = ContextVar("restart_timeout")


def is_async(function: Callable[..., Any]) -> bool:
    """Whether `function` is an `async def` function, or an object with an async `__call__`."""
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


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


def own_event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop that `run_coroutine` uses. The episodes' coroutines run on it too."""
    with _loop_lock:
        return _event_loop("own", os.getpid())


def users_event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop on which all of the user's coroutines run."""
    with _loop_lock:
        return _event_loop("users", os.getpid())


async def wait_for_any(futures: Collection[Future[Any]], seconds: float | None = None) -> None:
    """Wait until one of `futures` is done, or for `seconds`. Their errors are not raised.

    This avoids `asyncio.wrap_future`, which would raise a user's `SystemExit` inside the event
    loop, and so stop the loop.
    """
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    for future in futures:
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await done.wait()


def run_concurrently(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Run each call in a thread of its own, and return their results in order.

    The calling thread's timeout keeps counting while at least one call is running and has not
    paused its timeout.
    """
    if len(calls) == 1:
        return [calls[0]()]
    set_running, lock, running = getattr(_thread, "set_running", None), threading.Lock(), 0

    def count_running(started: bool) -> None:
        nonlocal running
        with lock:
            running += 1 if started else -1
            if set_running:
                set_running(running > 0)

    def run(call: Callable[[], T], result: Future[T]) -> None:
        try:
            with track_timeout(count_running):
                value = call()
        except BaseException as error:
            result.set_exception(error)
        else:
            result.set_result(value)

    results = [Future[T]() for _ in calls]
    with pause_timeout():
        for arguments in zip(calls, results, strict=True):
            # These are daemon threads, because one that hangs must not prevent the exit.
            threading.Thread(target=run, args=arguments, name="burnish-tool", daemon=True).start()
        return [result.result() for result in results]


def restart_timeout(after: float) -> None:
    """Give the calling coroutine a new `AsyncLimiter` timeout that starts in `after` seconds."""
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


class Clock:
    """A countdown timer that can be paused. It starts paused, and any thread may read it."""

    def __init__(self, seconds: float) -> None:
        self._state: tuple[float, float | None] = (seconds, None)

    def run(self, running: bool) -> None:
        """Start or pause the countdown."""
        self._state = (self.left, time.monotonic() if running else None)

    @property
    def running(self) -> bool:
        return self._state[1] is not None

    @property
    def left(self) -> float:
        """The seconds that remain. Negative once the time has run out."""
        left, since = self._state
        return left if since is None else left - (time.monotonic() - since)

    async def wait_for_any(self, futures: Collection[Future[Any]]) -> None:
        """Wait until one of `futures` is done, or until the time has run out."""
        while self.left > 0 and not any(future.done() for future in futures):
            await wait_for_any(futures, max(self.left, _POLL_SECONDS))


@contextmanager
def track_timeout(set_running: Callable[[bool], None]) -> Iterator[None]:
    """Count the time inside this context against the current thread's timeout.

    `set_running` is called with True each time that the clock starts, and False when it stops.
    """
    _thread.set_running = set_running
    set_running(True)
    try:
        yield
    finally:
        _thread.set_running = None
        set_running(False)


@contextmanager
def pause_timeout() -> Iterator[None]:
    """Pause the current thread's timeout inside this context, if it has one."""
    set_running, _thread.set_running = getattr(_thread, "set_running", None), None
    if set_running:
        set_running(False)
    try:
        yield
    finally:
        _thread.set_running = set_running
        if set_running:
            set_running(True)


def count_cpu_cores() -> int:
    """Count the CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
    """Return the background event loop `name` of the process id `process`, starting it if needed.

    It lasts as long as the process, because users' clients and locks bind to the first loop that
    they run on. It has its own thread, because a notebook's main thread already runs a loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"burnish-{name}", daemon=True).start()
    return loop
