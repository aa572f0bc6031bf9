"""The entry point of a local worker. It is apart from the launcher, so that it imports little."""

import os
import signal
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from burnish.workers.rpc_server import RpcServer


def serve(descriptor: int) -> None:
    """Run the calls that arrive on a socket. When it closes, kill this worker's process group."""
    os.set_inheritable(descriptor, False)
    server, connection, lock = RpcServer("127.0.0.1"), Connection(descriptor), threading.Lock()

    def send_reply(number: int, reply: Future[bytes]) -> None:
        with lock, suppress(OSError):
            connection.send((number, reply.result()))

    with suppress(EOFError, OSError):
        while True:
            number, queue, message = connection.recv()
            server.submit(queue, message).add_done_callback(partial(send_reply, number))
    os.killpg(os.getpid(), signal.SIGKILL)  # A queue may be blocked on a rank that has died.
