"""The sockets on which a run's own processes accept connections."""

from contextlib import suppress

import psutil


def listening_addresses(pid):
    """Return the (host, port) of each listening TCP socket of a process and its descendants."""
    root, found = psutil.Process(pid), set()
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            found |= {(*s.laddr,) for s in sockets if s.status == psutil.CONN_LISTEN}
    return found
