"""The first rank's end of a group that broadcasts weights to one engine's GPUs.

The requests that make the engine join the group and receive are in its `Dialect`.
"""

from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.config.schema import Config
from burnish.distributed.rendezvous import serve_store
from burnish.inference.engines.process import free_port
from burnish.inference.engines.protocol import TransferGroup


class Broadcaster(Protocol):
    group: TransferGroup

    def connect(self) -> None:
        """Wait until the engine has joined the group."""

    def broadcast(self, weight: Tensor) -> None:
        """Send a contiguous tensor that is on this rank's device."""


def make_broadcaster(config: Config, address: str, device: torch.device) -> Broadcaster:
    """The group's rendezvous will listen on `address` alone."""
    kind = _VllmBroadcaster if config.rollout.engine == "vllm" else _SglangBroadcaster
    return kind(config, address, device)


class _VllmBroadcaster:
    """vLLM receives on its own NCCL communicator, so this end imports the same one.

    It sends one tensor per broadcast. That needs none of vLLM's trainer classes, whose interface
    changed in 0.33.
    """

    def __init__(self, config: Config, address: str, device: torch.device) -> None:
        self.group = TransferGroup(address, free_port(address), 1 + config.engine.gpus, "nccl")
        self._device = device

    def connect(self) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        address, port, size, _ = self.group
        self._communicator = trainer_init(
            {"master_address": address, "master_port": port, "world_size": size}
        )

    def broadcast(self, weight: Tensor) -> None:
        stream = torch.get_device_module(self._device).current_stream()
        self._communicator.broadcast(weight, src=0, stream=stream)


class _SglangBroadcaster:
    def __init__(self, config: Config, address: str, device: torch.device) -> None:
        # The `tcp://` rendezvous of torch would listen on every interface.
        meeting, self._store = serve_store(address, config.placement.timeout)
        assert meeting.port
        backend = "gloo" if device.type == "cpu" else "nccl"
        self.group = TransferGroup(address, meeting.port, 1 + config.engine.gpus, backend)
        self._timeout: timedelta = meeting.timeout

    def connect(self) -> None:
        # Both ends must derive the same keys in the store, so this calls what SGLang calls.
        new_group: Any = dist.distributed_c10d._new_process_group_helper
        name, backend = self.group.name, dist.Backend(self.group.backend)
        store = dist.PrefixStore(name, self._store)
        self._process_group, _ = new_group(
            self.group.size, 0, [], backend, store, name, timeout=self._timeout
        )

    def broadcast(self, weight: Tensor) -> None:
        self._process_group.broadcast(weight, 0).wait()
