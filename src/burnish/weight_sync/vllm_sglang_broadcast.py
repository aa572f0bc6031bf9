"""Weight sync to vLLM and SGLang by a broadcast from rank 0 (`engine.transfer=direct`).

Rank 0 broadcasts to one engine's GPUs, while the driver sends the HTTP requests that make the
engine receive (see `EngineProtocol`). The rank sends no requests itself, because it cannot reach an
engine on another node.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.config.schema import Config
from burnish.distributed.rendezvous import LOOPBACK, start_tcp_store
from burnish.errors import SamplerLost
from burnish.inference.engines.client import EngineClient
from burnish.inference.engines.process import free_port
from burnish.inference.engines.protocol import HttpRequest, TensorSpec, TransferGroup
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.protocols import SyncResult
from burnish.weight_sync.channel import (
    BroadcastGroup,
    WeightChannels,
    cancel_channel,
    without_nccl_watchdog,
)
from burnish.weight_sync.engine_format import EngineWeightFormat, gather_engine_weights
from burnish.workers.handle import WorkerGroup
from burnish.workers.rpc import RpcCall, WorkerObject
from burnish.workers.rpc_server import RPC_SERVER, RpcServer

DIRECT_SENDER: "WorkerObject[DirectSender]" = WorkerObject("direct_sender")


class DirectTransfer:
    """The driver's side of weight sync by broadcast.

    Rank 0 sends the weights, and the driver's HTTP requests make the engine receive them.
    """

    def __init__(self, ranks: WorkerGroup) -> None:
        self._ranks = ranks
        self._groups: dict[tuple[EngineClient, int], TransferGroup] = {}

    def send(self, servers: Sequence[EngineClient]) -> SyncResult[EngineClient]:
        """Pause each server in turn, broadcast the weights to it, and resume it."""
        (buckets, size), lost = self._buckets, {}
        for server in servers:
            try:
                with server.loading():
                    group = self._group_with(server)
                    server.post(server.protocol.begin_update)
                    posts = [server.protocol.receive(group, bucket) for bucket in buckets]
                    broadcast = DIRECT_SENDER.rpc(DirectSender.send, group)
                    self._call_while_posting(broadcast, group, server, posts)
                    server.post(server.protocol.end_update)
            except SamplerLost as error:
                lost[server] = error
        return SyncResult(size, lost)

    @cached_property
    def _buckets(self) -> tuple[list[list[TensorSpec]], int]:
        return self._ranks.call_all(DIRECT_SENDER.rpc(DirectSender.describe_buckets))[0]

    def _group_with(self, server: EngineClient) -> TransferGroup:
        """Return the process group of rank 0 and a server. A restarted server gets a new one."""
        key = (server, server.starts)
        if key not in self._groups:
            for old in [x for x in self._groups if x[0] is server]:
                cancel_channel(self._ranks.workers[0], self._groups.pop(old).name)
            locate = RPC_SERVER.rpc(RpcServer.location)
            address = self._ranks.call_all(locate)[0].address
            if server.managed and server.managed.call(locate).address == address:
                address = LOOPBACK
            group = self._ranks.call_all(DIRECT_SENDER.rpc(DirectSender.open_group, address))[0]
            assert group
            posts = [server.protocol.join_group(group)]
            connect = DIRECT_SENDER.rpc(DirectSender.connect, group)
            self._call_while_posting(connect, group, server, posts)
            self._groups[key] = group
        return self._groups[key]

    def _call_while_posting(
        self,
        call: RpcCall[str | None],
        group: TransferGroup,
        server: EngineClient,
        posts: Sequence[HttpRequest],
    ) -> None:
        """Run `call` on the ranks while another thread sends the requests `posts` to the server.

        They must run concurrently, because the ranks and the server wait for each other.
        """

        def cancel_if_failed(posted: Future[Any]) -> None:
            if posted.exception():
                cancel_channel(self._ranks.workers[0], group.name)

        thread = ThreadPoolExecutor(1, "burnish-transfer")
        posted = thread.submit(lambda: [server.post(post) for post in posts])
        posted.add_done_callback(cancel_if_failed)
        thread.shutdown(wait=False)
        if failure := self._ranks.call_all(call, may_stall=True)[0]:
            reply = f" {posted.exception()}" if posted.done() and posted.exception() else ""
            raise SamplerLost(
                f"{server.name} failed to receive the weights: {failure}{reply}\nIf that persists, "
                "set engine.transfer=storage."
            )
        posted.result()


@dataclass
class DirectSender:
    """Sends weights to an engine from a learner rank: all ranks gather, and rank 0 broadcasts.

    `connect` and `send` return their error as text, because the learner must outlive an engine
    that fails.
    """

    config: Config
    checkpointer: ModelCheckpointer
    weight_format: EngineWeightFormat
    device: torch.device
    is_rank_zero: bool
    channels: WeightChannels

    def __post_init__(self) -> None:
        self._connectors: dict[TransferGroup, Callable[[], BroadcastGroup]] = {}

    def describe_buckets(self) -> tuple[list[list[TensorSpec]], int]:
        """Return the tensors that `send` will broadcast, in buckets, and their size in bytes."""
        buckets = [*gather_engine_weights(self.checkpointer, self.weight_format, shapes_only=True)]
        size = sum(x.nbytes for bucket in buckets for x in bucket.values())
        return list(map(TensorSpec.of, buckets)), size

    def open_group(self, address: str) -> TransferGroup | None:
        """On rank 0, prepare a process group for an engine to join, listening only on `address`."""
        if not self.is_rank_zero:
            return None
        kind = _VllmGroup if self.config.rollout.engine == "vllm" else _SglangRendezvous
        prepared = kind(self.config, address, self.device)
        self._connectors[prepared.group] = prepared.connect
        return prepared.group

    def connect(self, group: TransferGroup) -> str | None:
        """Wait until the engine has joined the group."""
        channel = self.channels[group.name]
        if self.is_rank_zero:
            channel.connect(self._connectors[group])
        return channel.failure

    def send(self, group: TransferGroup) -> str | None:
        """Broadcast every weight to the group, each as a contiguous tensor on this device."""
        channel = self.channels[group.name]
        for bucket in gather_engine_weights(self.checkpointer, self.weight_format):
            for weight in bucket.values() if self.is_rank_zero else ():
                channel.transfer(weight.to(self.device).contiguous())
        return channel.failure


class _VllmGroup:
    """A `BroadcastGroup` of rank 0 and vLLM, over vLLM's own kind of NCCL communicator.

    It sends one tensor per broadcast. That needs none of vLLM's trainer classes, whose interface
    changed in 0.33.
    """

    def __init__(self, config: Config, address: str, device: torch.device) -> None:
        self.group = TransferGroup(address, free_port(address), 1 + config.engine.gpus, "nccl")
        self._device_module = torch.get_device_module(device)
        # The weights are gathered on this stream, so broadcast on it too. Save it now, because
        # vLLM switches the current stream of the thread that calls `connect`.
        self._stream = self._device_module.current_stream()

    def connect(self) -> BroadcastGroup:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        address, port, size, _ = self.group
        self._communicator = trainer_init(
            {"master_address": address, "master_port": port, "world_size": size}
        )
        return self

    def broadcast(self, tensor: Tensor, root: int) -> "_QueuedBroadcast":
        self._communicator.broadcast(tensor, src=root, stream=self._stream)
        event = self._device_module.Event()
        event.record(self._stream)
        return _QueuedBroadcast(event)

    def abort(self) -> None:
        self._communicator.destroy()  # This calls `ncclCommAbort`.


class _QueuedBroadcast(NamedTuple):
    """A broadcast on a CUDA stream. It is complete once the stream has reached `event`."""

    event: Any

    def is_completed(self) -> bool:
        return self.event.query()

    def wait(self) -> None:
        self.event.synchronize()


class _SglangRendezvous:
    """Creates the `torch.distributed` process group of rank 0 and SGLang."""

    def __init__(self, config: Config, address: str, device: torch.device) -> None:
        # The `tcp://` rendezvous of torch would listen on every interface.
        rendezvous, self._store = start_tcp_store(address, config.placement.timeout)
        assert rendezvous.port
        backend = "gloo" if device.type == "cpu" else "nccl"
        self.group = TransferGroup(address, rendezvous.port, 1 + config.engine.gpus, backend)
        self._timeout, self._device = rendezvous.timeout, device

    def connect(self) -> BroadcastGroup:
        # Both ends must derive the same keys in the store, so this calls what SGLang calls.
        new_group: Any = dist.distributed_c10d._new_process_group_helper
        name, backend = self.group.name, dist.Backend(self.group.backend)
        store = dist.PrefixStore(name, self._store)
        with without_nccl_watchdog(self._device):
            return new_group(self.group.size, 0, [], backend, store, name, timeout=self._timeout)[0]
