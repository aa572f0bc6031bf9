"""A worker as a Ray actor. It is apart from the pool, so that starting one imports little."""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Callable

import psutil

from burnish.workers import gpus
from burnish.workers.rpc_server import RpcServer


class WorkerActor:
    def __init__(self, find_address: Callable[[], str]) -> None:
        os.dup2(2, 1)  # Ray passes both on to the command, whose standard output is for results
        if (own := gpus.visible()) is not None:  # on ROCm, Ray sets only HIP's variable
            os.environ.update(gpus.assigning(own))
        address = find_address()
        if interface := _interface_of(address):  # gloo would go by the host's name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        self._host = RpcServer(address)

    async def call(self, lane: str, call: bytes) -> bytes:
        return await asyncio.wrap_future(self._host.submit(lane, call))


def _interface_of(address: str) -> str | None:
    own = ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0])
    wanted = "127.0.0.1" if own.is_loopback else str(own)
    interfaces = psutil.net_if_addrs().items()
    return next(
        (name for name, found in interfaces if any(x.address == wanted for x in found)), None
    )
