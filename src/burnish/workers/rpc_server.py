"""The worker's side of remote calls: it runs them, and reports on its own progress.

Every call names a queue. Each queue has one thread, so its calls run in order, while calls in
different queues run concurrently.

A worker starts in `serve_parent` or in `WorkerActor`. They are in this module, and not in the
launchers' modules, so that a worker can answer calls before it has imported torch.
"""

import asyncio
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NamedTuple

from burnish.workers.node import environment_for_gpus, find_interface, visible_gpus
from burnish.workers.rpc import RpcFailure, RpcReply, WorkerObject, dumps

MAIN_QUEUE = "main"
"""The queue for all work on a model. Only calls in this queue are watched for hangs."""
ASYNC_QUEUE = "async"
"""The queue for `async` functions. Its calls run concurrently, on an event loop."""
RPC_SERVER: "WorkerObject[RpcServer]" = WorkerObject("rpc_server")
_FRAMES_SHOWN = 8


class Heartbeat(NamedTuple):
    """A worker's periodic report of whether its main queue is making progress."""

    stalled_seconds: float
    """How long the main queue's thread has been in the same innermost Python frame."""
    stack: str
    """The stack trace of the main queue's thread, if it is stalled. Otherwise it is empty."""


class WorkerLocation(NamedTuple):
    """A worker's host name, its IP address, and its visible GPUs, separated by commas."""

    machine: str
    address: str
    gpus: str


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
        return WorkerLocation(socket.gethostname(), self._address, visible_gpus() or "")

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
            return self._reply(call.run(), None)
        except BaseException as error:  # This includes a result that cannot be pickled.
            return self._reply(None, RpcFailure.of(error))
        finally:
            if queue == MAIN_QUEUE:
                self._watched_thread = self._last_frame = None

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


def serve_parent(connection: Connection) -> None:
    """Serve the driver's calls in a local worker, and kill its process group on disconnection."""
    server, lock = RpcServer("127.0.0.1"), threading.Lock()

    def send_reply(number: int, reply: Future[bytes]) -> None:
        with lock, suppress(OSError):
            connection.send((number, reply.result()))

    with suppress(EOFError, OSError):
        while True:
            number, queue, message = connection.recv()
            server.submit(queue, message).add_done_callback(partial(send_reply, number))
    os.killpg(os.getpid(), signal.SIGKILL)  # A queue may be blocked on a rank that has died.


class WorkerActor:
    """The Ray actor that passes the driver's calls to an `RpcServer`."""

    def __init__(self, find_address: Callable[[], str]) -> None:
        # Ray forwards both streams to the driver, whose standard output is reserved for results.
        os.dup2(2, 1)
        if (own := visible_gpus()) is not None:  # On ROCm, Ray sets only HIP's variable.
            os.environ.update(environment_for_gpus(own))
        address = find_address()
        if interface := find_interface(address):  # Otherwise gloo resolves the host name.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        self._server = RpcServer(address)

    async def call(self, queue: str, message: bytes) -> bytes:
        return await asyncio.wrap_future(self._server.submit(queue, message))
