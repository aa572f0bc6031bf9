"""The worker's side of remote calls: it runs them, and reports on its own progress.

Every call names a queue. Each queue has one thread, so its calls run in order, while calls in
different queues run concurrently.
"""

import asyncio
import logging
import pickle
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from burnish.errors import UserError
from burnish.workers import gpus
from burnish.workers.rpc import RpcFailure, RpcReply, WorkerObject, dumps

MAIN_QUEUE = "main"
"""The queue for all work on a model. It is the only one that is watched for hangs."""
ASYNC_QUEUE = "async"
"""The queue for `async` functions. Its calls run concurrently, on an event loop."""
RPC_SERVER: "WorkerObject[RpcServer]" = WorkerObject("rpc_server")
_FRAMES_SHOWN = 8


class Heartbeat(NamedTuple):
    """A worker's periodic report of whether its main queue is making progress."""

    stalled_seconds: float
    """How long the main queue's thread has been in the same innermost Python frame."""
    stack: str
    """Where that thread is. Empty if it has moved since the last heartbeat."""


class WorkerLocation(NamedTuple):
    """Where a worker runs."""

    machine: str
    address: str
    gpus: str
    """Its visible GPUs, separated by commas."""


class RpcServer(logging.Handler):
    """Runs the driver's calls in a worker. It also collects log records, to send with replies."""

    def __init__(self, address: str) -> None:
        """`address` is where the run's other processes can reach this one."""
        super().__init__()
        self._address = address
        self._queues = defaultdict[str, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1))
        self._log_records: deque[tuple[int, str]] = deque()
        self._watched_thread: int | None = None
        self._last_frame: FrameType | None = None
        self._last_frame_since = 0.0
        RPC_SERVER.register(self)
        logger = logging.getLogger("burnish")
        logger.handlers, logger.propagate = [self], False
        logger.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        self._log_records.append((record.levelno, record.getMessage()))

    def submit(self, queue: str, message: bytes) -> Future[bytes]:
        """Queue a pickled call from `WorkerHandle.call`. The future gives a pickled `RpcReply`."""
        if queue == ASYNC_QUEUE:
            return asyncio.run_coroutine_threadsafe(self._run_async(message), self._event_loop)
        return self._queues[queue].submit(self._run, queue, message)

    def location(self) -> WorkerLocation:
        return WorkerLocation(socket.gethostname(), self._address, gpus.visible() or "")

    def require_file(self, file: Path) -> None:
        """Raise `UserError` unless this node can see a file that the driver can see."""
        if not file.exists():
            raise UserError(
                f"The node {socket.gethostname()} cannot see {file.parent}. `run.dir` and a "
                "model's folder must be on storage that all nodes share, at the same path."
            )

    def heartbeat(self) -> Heartbeat:
        """Report how long the main queue has been stuck, by comparing with the last heartbeat."""
        frame = sys._current_frames().get(self._watched_thread or 0)
        if frame is None or frame is not self._last_frame:
            self._last_frame, self._last_frame_since = frame, time.monotonic()
            return Heartbeat(0.0, "")
        stack = "".join(traceback.format_stack(frame, _FRAMES_SHOWN)).rstrip()
        return Heartbeat(time.monotonic() - self._last_frame_since, stack)

    def _run(self, queue: str, message: bytes) -> bytes:
        try:
            call, may_stall = pickle.loads(message)
            if queue == MAIN_QUEUE and not may_stall:
                self._watched_thread = threading.get_ident()
            value, failure = call.run(), None
        except BaseException as error:
            value, failure = None, RpcFailure.of(error)
        if queue == MAIN_QUEUE:
            self._watched_thread = self._last_frame = None
        return self._reply(value, failure)

    async def _run_async(self, message: bytes) -> bytes:
        try:
            call, _ = pickle.loads(message)
            return self._reply(await call.run(), None)
        except BaseException as error:
            return self._reply(None, RpcFailure.of(error))

    @cached_property
    def _event_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="burnish-async", daemon=True).start()
        return loop

    def _reply(self, value: Any, failure: RpcFailure | None) -> bytes:
        with self.lock:  # type: ignore[union-attr]
            records = [self._log_records.popleft() for _ in range(len(self._log_records))]
        return dumps(RpcReply(value, failure, records))
