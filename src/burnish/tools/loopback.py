"""Opens the port of a command that has a `--port` option."""

import os
import socket

from burnish.errors import UserError

HOST = "127.0.0.1"


def listen_on_loopback(port: int) -> socket.socket:
    """Return a socket that listens at `port`, or at a free one if that is 0."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UserError(f"Cannot listen on port {port}: {reason}. Give another --port.") from None
