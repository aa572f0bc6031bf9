"""How a run's processes find each other, and the groups that they form."""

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
"""Environment variables that make process groups listen only on the loopback."""


class Rendezvous(NamedTuple):
    """A file on one machine, where a TCP store would ask DNS for names. Else a host and port."""

    place: str
    port: int | None
    seconds: float
    """After which a wait for another process fails."""

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self.seconds)

    def store(self, name: str) -> dist.Store:
        store: dist.Store
        if self.port is None:
            store = dist.FileStore(f"{self.place}-{name}", -1)
            store.set_timeout(self.timeout)
        else:
            store = dist.TCPStore(self.place, self.port, timeout=self.timeout)
        return dist.PrefixStore(name, store)


def serve_store(address: str, seconds: float) -> tuple[Rendezvous, dist.Store]:
    """It listens on `address` alone, for as long as the store is held."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=4096)
    meeting = Rendezvous(address, listener.getsockname()[1], seconds)
    return meeting, dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=meeting.timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_ranks(
    meeting: Rendezvous, name: str, rank: int, ranks: int, device: torch.device
) -> ParallelAxis:
    """A process does this once: with the learner's other ranks, or with its own sampler's."""
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(
        backend, store=meeting.store(name), rank=rank, world_size=ranks, timeout=meeting.timeout
    )
    return ParallelAxis(dist.group.WORLD, ranks, rank)


class WeightChannel:
    """From one rank to one sampler. Each has its own, so a sampler's death breaks no other."""

    def __init__(self, meeting: Rendezvous, name: str, sending: bool, device: torch.device) -> None:
        store, rank = meeting.store(name), int(not sending)
        kind = "ProcessGroupGloo" if device.type == "cpu" else "ProcessGroupNCCL"
        self._group = getattr(dist, kind)(store, rank, 2, meeting.timeout)

    def carry(self, tensor: torch.Tensor) -> None:
        """Both ends call this. It overwrites the sampler's `tensor` with the rank's."""
        self._group.broadcast(tensor, 0).wait()
