"""The entry point of a Ray worker. It is apart from the launcher, so that it imports little."""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Callable

import psutil

from burnish.workers import gpus
from burnish.workers.rpc_server import RpcServer


class WorkerActor:
    """The Ray actor that passes the driver's calls to an `RpcServer`."""

    def __init__(self, find_address: Callable[[], str]) -> None:
        # Ray forwards both streams to the driver, whose standard output is reserved for results.
        os.dup2(2, 1)
        if (own := gpus.visible()) is not None:  # On ROCm, Ray sets only HIP's variable.
            os.environ.update(gpus.environment_for_gpus(own))
        address = find_address()
        if interface := _interface_of(address):  # Otherwise gloo resolves the host name.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        self._server = RpcServer(address)

    async def call(self, queue: str, message: bytes) -> bytes:
        return await asyncio.wrap_future(self._server.submit(queue, message))


def _interface_of(address: str) -> str | None:
    """Return the name of the network interface that has this address."""
    own = ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0])
    wanted = "127.0.0.1" if own.is_loopback else str(own)
    interfaces = psutil.net_if_addrs().items()
    return next(
        (name for name, found in interfaces if any(x.address == wanted for x in found)), None
    )
