"""Runs an agent's function in the background, and stops it if the episode ends first."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from burnish.plugins.awaiting import users_event_loop, wait_for_any

_CLEANUP_SECONDS = 10
"""How long a canceled `async` agent may take to clean up."""


class RunningAgent:
    """One call of the user's function, in its own thread or, if `async`, on `users_event_loop`."""

    def __init__(self, call: Callable[[], Any], is_async: bool) -> None:
        self.result: Future[Any] = Future()
        self._task: asyncio.Task[None] | None = None
        self._thread: threading.Thread | None = None
        if is_async:
            users_event_loop().call_soon_threadsafe(self._start_task, call)
        else:
            # It is a daemon thread, because one that hangs must not prevent the exit.
            self._thread = threading.Thread(
                target=self._run_in_thread, args=[call], name="burnish-agent", daemon=True
            )
            self._thread.start()

    async def stop(self) -> None:
        """Stop the agent if it is still running."""
        if self.result.done():
            return
        if self._thread and self._thread.is_alive():
            _interrupt(self._thread)
            return
        users_event_loop().call_soon_threadsafe(lambda: self._task and self._task.cancel())
        await wait_for_any([self.result], _CLEANUP_SECONDS)

    def _run_in_thread(self, call: Callable[[], Any]) -> None:
        try:
            result = call()
        except BaseException as error:
            for pid in _children_of(threading.current_thread()):
                kill_process_tree(pid)
            self.result.set_exception(error)
            return
        if inspect.isawaitable(result):  # A plain function may wrap an `async` one.
            users_event_loop().call_soon_threadsafe(self._start_task, lambda: result)
        else:
            self.result.set_result(result)

    def _start_task(self, call: Callable[[], Awaitable[Any]]) -> None:
        async def run() -> None:
            try:
                self.result.set_result(await call())
            except BaseException as error:  # An uncaught `SystemExit` would stop the event loop.
                self.result.set_exception(error)

        self._task = asyncio.create_task(run())
        # A task that is canceled before its first step never enters `run`.
        self._task.add_done_callback(lambda _: self.result.cancel())


def kill_process_tree(pid: int) -> None:
    """Kill a process and all its descendants."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def _interrupt(thread: threading.Thread) -> None:
    """Raise `SystemExit` in a thread as soon as it runs Python code, and kill its subprocesses.

    Otherwise an agent in an endless loop would compete for the GIL for the rest of the run.
    """
    ident = ctypes.c_ulong(thread.ident or 0)
    children = _children_of(thread)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
    for pid in children:
        kill_process_tree(pid)


def _children_of(thread: threading.Thread) -> list[int]:
    """Return the processes that a running thread has started. Only Linux lists them."""
    with suppress(OSError):
        listed = Path(f"/proc/self/task/{thread.native_id}/children").read_text()
        return list(map(int, listed.split()))
    return []
