"""The inside of a worker: it carries out calls, in order within each of its named lanes."""

import asyncio
import logging
import pickle
import pkgutil
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any

from burnish.errors import UserError
from burnish.workers import gpus
from burnish.workers.messages import (
    Heartbeat,
    RpcCall,
    RpcFailure,
    RpcReply,
    WorkerLocation,
    dumps,
    held,
)

MAIN = "main"
"""The lane of all work on a model, and the one that is watched."""
ASYNC = "async"
"""The lane of `async` targets, whose calls run concurrently."""
_FRAMES_SHOWN = 8


class RpcServer(logging.Handler):
    def __init__(self, address: str) -> None:
        """`address` is where the run's other processes can reach this one."""
        super().__init__()
        self._address = address
        self._lanes = defaultdict[str, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1))
        self._logged: deque[tuple[int, str]] = deque()
        self._watched: int | None = None
        self._seen: tuple[FrameType | None, float] = (None, 0.0)
        held.host = self
        logger = logging.getLogger("burnish")
        logger.handlers, logger.propagate = [self], False
        logger.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        self._logged.append((record.levelno, record.getMessage()))

    def submit(self, lane: str, call: bytes) -> Future[bytes]:
        if lane == ASYNC:
            return asyncio.run_coroutine_threadsafe(self._await_call(call), self._event_loop)
        return self._lanes[lane].submit(self._carry_out, lane, call)

    def place(self) -> WorkerLocation:
        return WorkerLocation(socket.gethostname(), self._address, gpus.visible() or "")

    def require(self, file: Path) -> None:
        if not file.exists():
            raise UserError(
                f"The node {socket.gethostname()} cannot see {file.parent}. `run.dir` and a "
                "model's folder must be on storage that all nodes share, at the same path."
            )

    def pulse(self) -> Heartbeat:
        frame = sys._current_frames().get(self._watched or 0)
        if frame is None or frame is not self._seen[0]:
            self._seen = (frame, time.monotonic())
            return Heartbeat(0.0, "")
        stack = "".join(traceback.format_stack(frame, _FRAMES_SHOWN)).rstrip()
        return Heartbeat(time.monotonic() - self._seen[1], stack)

    def _carry_out(self, lane: str, message: bytes) -> bytes:
        try:
            call: RpcCall = pickle.loads(message)
            if lane == MAIN and not call.patient:
                self._watched = threading.get_ident()
            value, failure = _invoke(call), None
            if call.keep:
                setattr(held, call.keep, value)
        except BaseException as error:
            value, failure = None, RpcFailure.of(error)
        if lane == MAIN:
            self._watched, self._seen = None, (None, 0.0)
        return self._reply(None if failure or call.keep else value, failure)

    async def _await_call(self, message: bytes) -> bytes:
        try:
            return self._reply(await _invoke(pickle.loads(message)), None)
        except BaseException as error:
            return self._reply(None, RpcFailure.of(error))

    @cached_property
    def _event_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="burnish-async", daemon=True).start()
        return loop

    def _reply(self, value: Any, failure: RpcFailure | None) -> bytes:
        with self.lock:  # type: ignore[union-attr]
            logged = [self._logged.popleft() for _ in range(len(self._logged))]
        return dumps(RpcReply(value, failure, logged))


def _invoke(call: RpcCall) -> Any:
    named = ":" in call.target
    target = pkgutil.resolve_name(call.target) if named else attrgetter(call.target)(held)
    return target(*call.arguments)
