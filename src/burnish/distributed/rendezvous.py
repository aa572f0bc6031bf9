"""Rendezvous: how a run's processes find each other and form process groups."""

import socket
import sys
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from burnish.distributed.collectives import ParallelAxis

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACES = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0"
)
"""Environment variables that make process groups listen only on the loopback interface."""


class Rendezvous(NamedTuple):
    """The address of the `torch.distributed` store through which processes connect.

    On one machine the store is a file, because a TCP store would look up host names in DNS.
    """

    address: str
    """A host name, or a file path if `port` is None."""
    port: int | None
    timeout_seconds: float
    """How long to wait for another process before failing."""

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self.timeout_seconds)

    def store(self, name: str) -> dist.Store:
        """Connect to the store, in a namespace of keys called `name`."""
        store: dist.Store
        if self.port is None:
            store = dist.FileStore(f"{self.address}-{name}", -1)
            store.set_timeout(self.timeout)
        else:
            store = dist.TCPStore(self.address, self.port, timeout=self.timeout)
        return dist.PrefixStore(name, store)


def start_tcp_store(address: str, seconds: float) -> tuple[Rendezvous, dist.Store]:
    """Start a TCP store on a free port. It listens only on `address`.

    The server runs for as long as the caller holds the returned store.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=4096)
    port = listener.getsockname()[1]
    rendezvous = Rendezvous(address, port, seconds)
    return rendezvous, dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=rendezvous.timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_process_group(
    rendezvous: Rendezvous, name: str, rank: int, ranks: int, device: torch.device
) -> ParallelAxis:
    """Initialize this process's default process group, and return it as an axis.

    A process calls this once, to join either the learner's ranks or the ranks of one sampler.
    """
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    store, timeout = rendezvous.store(name), rendezvous.timeout
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    return ParallelAxis(dist.group.WORLD, ranks, rank)
