"""Weight sync through CUDA IPC, to vLLM servers that share the learner's GPUs.

All ranks gather one bucket at a time. Each rank exports IPC handles to its copy, and the vLLM
worker on the same GPU reads its own shard from there. A server's KV cache stays released (vLLM's
sleep mode) until the ranks have freed the memory that gathering took.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from burnish.errors import BurnishError, SamplerLost, UserError, first_line
from burnish.inference.engines.client import EngineClient
from burnish.inference.engines.protocol import TensorSpec
from burnish.inference.engines.vllm import IpcHandle, Vllm
from burnish.inference.replicas import call_each
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.memory.cuda_allocator import shareable_allocations
from burnish.model.device import release_memory
from burnish.protocols import SyncResult
from burnish.weight_sync.engine_format import EngineWeightFormat, gather_engine_weights
from burnish.workers.handle import WorkerGroup
from burnish.workers.rpc import WorkerObject

IPC_SENDER: "WorkerObject[IpcSender]" = WorkerObject("ipc_sender")


class SharedBucket(NamedTuple):
    """One rank's copy of a bucket of weights."""

    tensors: list[TensorSpec]
    size: int
    """The total size of the bucket's tensors, in bytes."""
    handles: dict[str, list[IpcHandle]]
    """Maps the rank's GPU UUID to an IPC handle per tensor. Empty if no server reads them."""


@dataclass(frozen=True)
class IpcTransfer:
    """The driver's side of weight sync by CUDA IPC. It passes the ranks' handles to the servers."""

    ranks: WorkerGroup
    gpus_per_server: int

    def send(self, servers: Sequence[EngineClient]) -> SyncResult[EngineClient]:
        lost: dict[EngineClient, SamplerLost] = {}

        def alive() -> list[EngineClient]:
            return [server for server in servers if server not in lost]

        def on_servers(call: Callable[[EngineClient], None]) -> None:
            lost.update(call_each(alive(), partial(_call_with_hint, call))[1])

        size = 0
        self.ranks.call_all(IPC_SENDER.rpc(IpcSender.begin))
        on_servers(_begin_update)
        while alive() and (buckets := self._share_next_bucket(alive())):
            on_servers(partial(self._load_bucket, buckets))
            size += buckets[0].size
        on_servers(lambda server: server.post(Vllm.end_update))
        self.ranks.call_all(IPC_SENDER.rpc(IpcSender.finish))
        on_servers(EngineClient.wake)
        return SyncResult(size, lost)

    def _share_next_bucket(self, servers: Sequence[EngineClient]) -> list[SharedBucket]:
        """Return each rank's copy of the next bucket, or an empty list after the last one."""
        read = {rank for server in servers for rank in self._ranks_of(server)}
        ranks = range(len(self.ranks.workers))
        calls = [IPC_SENDER.rpc(IpcSender.share_next_bucket, rank in read) for rank in ranks]
        return list(filter(None, self.ranks.call_per_rank(calls)))

    def _load_bucket(self, buckets: Sequence[SharedBucket], server: EngineClient) -> None:
        handles = {gpu: x for n in self._ranks_of(server) for gpu, x in buckets[n].handles.items()}
        server.post(Vllm.receive_ipc(buckets[0].tensors, handles))

    def _ranks_of(self, server: EngineClient) -> range:
        """Return the learner ranks whose GPUs `server` shares. The first rank started it."""
        assert server.managed
        return range(server.managed.slot, server.managed.slot + self.gpus_per_server)


def _call_with_hint(call: Callable[[EngineClient], None], server: EngineClient) -> None:
    """Run `call(server)`. If it fails, add the advice to set `engine.transfer=storage`."""
    try:
        call(server)
    except BurnishError as error:
        hint = "If weight sync through CUDA IPC keeps failing, set engine.transfer=storage."
        raise type(error)(f"{str(error).rstrip('.')}. {hint}") from None


def _begin_update(server: EngineClient) -> None:
    server.sleep()  # This also pauses it, and clears its prefix cache.
    for request in (Vllm.wake_weights, Vllm.prepare_ipc, Vllm.begin_update):
        server.post(request)


@dataclass
class IpcSender:
    """Gathers the weights in a learner rank, and shares them with the vLLM worker on its GPU."""

    checkpointer: ModelCheckpointer
    weight_format: EngineWeightFormat
    device: torch.device

    def __post_init__(self) -> None:
        self._buckets: Iterator[dict[str, Tensor]] = iter(())
        self._shared: list[Tensor] = []

    def begin(self) -> None:
        release_memory(self.device)  # The engine is about to reallocate its weights.
        self._buckets = gather_engine_weights(self.checkpointer, self.weight_format)

    def share_next_bucket(self, is_read: bool) -> SharedBucket | None:
        """Gather the next bucket, if there is one. All ranks must call this.

        IPC handles are made only if a server will read them (`is_read`), because torch keeps a
        shared tensor's memory until the reader of its handle releases it. Each shared tensor is a
        new copy and not a reused buffer, because vLLM may hold it until the update ends.
        """
        self._shared = []
        if not (bucket := next(self._buckets, None)):
            return None
        specs, size = TensorSpec.of(bucket), sum(x.nbytes for x in bucket.values())
        return SharedBucket(specs, size, self._export(bucket) if is_read else {})

    def finish(self) -> None:
        """Free the transfer's GPU memory, since the engine is about to reallocate its KV cache."""
        self._buckets, self._shared = iter(()), []
        torch.cuda.ipc_collect()
        release_memory(self.device)

    def _export(self, bucket: dict[str, Tensor]) -> dict[str, list[IpcHandle]]:
        with shareable_allocations():
            self._shared = [
                x.to(self.device, copy=True, memory_format=torch.contiguous_format)
                for x in bucket.values()
            ]
        torch.cuda.synchronize()
        try:
            handles = [reduce_tensor(x)[1] for x in self._shared]
        except RuntimeError as error:
            raise UserError(
                f"The weights cannot be shared with vLLM through CUDA IPC ({first_line(error)}). "
                "Set engine.transfer=storage."
            ) from None
        return {str(torch.cuda.get_device_properties(self.device).uuid): handles}
