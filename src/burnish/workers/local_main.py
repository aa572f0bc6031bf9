"""The main thread of a worker on this machine. It lives for as long as its socket is open."""

import os
import signal
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from burnish.workers.rpc_server import RpcServer


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    host, connection, sending = RpcServer("127.0.0.1"), Connection(descriptor), threading.Lock()

    def answer(number: int, reply: Future[bytes]) -> None:
        with sending, suppress(OSError):
            connection.send((number, reply.result()))

    with suppress(EOFError, OSError):
        while True:
            number, lane, call = connection.recv()
            host.submit(lane, call).add_done_callback(partial(answer, number))
    os.killpg(os.getpid(), signal.SIGKILL)  # a lane may be waiting for a rank that is gone
