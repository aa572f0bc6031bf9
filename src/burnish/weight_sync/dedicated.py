"""Weight sync to built-in samplers that have their own workers and devices.

Each sampler worker is connected to one learner rank by a `WeightChannel`. All ranks gather the
trained weights (only the adapter, under LoRA), and each streams them over its channels, through
one fixed-size buffer (a bucket). Each weight travels in the dtype in which the sampler stores it. A
sampler whose checksums differ from the rank's counts as lost.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from burnish.distributed.rendezvous import Rendezvous
from burnish.distributed.sampler_parallel import PieceSelector
from burnish.distributed.weights import ModelWeights
from burnish.errors import SamplerLost
from burnish.inference.sampler_server import RemoteSampler, SamplerServer
from burnish.protocols import SyncResult
from burnish.weight_sync.channel import (
    WeightChannel,
    WeightChannels,
    cancel_channel,
    create_pair_group,
)
from burnish.workers.handle import WorkerGroup
from burnish.workers.rpc import WorkerObject

R = TypeVar("R")

BUCKET_SENDER: "WorkerObject[BucketSender]" = WorkerObject("bucket_sender")
BUCKET_RECEIVER: "WorkerObject[BucketReceiver]" = WorkerObject("bucket_receiver")


class TransferReceipt(NamedTuple):
    """The size and checksums of the weights that were sent or received. Both ends must agree."""

    size: int
    """The total size of the weights, in bytes."""
    checksums: dict[str, int]


class DedicatedTransfer:
    """The driver's side of weight sync to dedicated samplers. It also compares the checksums."""

    def __init__(self, ranks: WorkerGroup) -> None:
        self._ranks, self._numbers = ranks, count()
        self._channels: dict[RemoteSampler, dict[str, int]] = {}
        """For each replica, a map from channel name to learner rank, in worker order."""

    def connect(self, replica: RemoteSampler, slots: Sequence[int]) -> None:
        """Connect each of a sampler's workers to one learner rank.

        `slots` lists those workers' numbers in the `WorkerPool`, which decide the ranks.
        """
        ranks = self._ranks.workers
        for name, rank in self._channels.get(replica, {}).items():  # Cancel any old channels.
            cancel_channel(ranks[rank], name)
        channels = {f"link-{next(self._numbers)}": slot % len(ranks) for slot in slots}
        self._channels[replica] = channels
        joining = [
            worker.call(BUCKET_RECEIVER.rpc(BucketReceiver.connect, name))
            for worker, name in zip(replica.workers, channels, strict=True)
        ]
        self._cancel_on_failure(replica, joining)
        for name, rank in channels.items():
            # The rank connects in a new queue, since it may be in the middle of an update.
            sender = ranks[rank].call(BUCKET_SENDER.rpc(BucketSender.connect, name), queue=name)
            self._ranks.wait([sender])
        replica.wait(joining)

    def send(self, replicas: Sequence[RemoteSampler]) -> SyncResult[RemoteSampler]:
        receive = BUCKET_RECEIVER.rpc(BucketReceiver.receive)
        receiving = [replica.call_all(receive) for replica in replicas]
        for replica, futures in zip(replicas, receiving, strict=True):
            self._cancel_on_failure(replica, futures)
        pairs = [pair for replica in replicas for pair in self._channels[replica].items()]
        calls = [
            BUCKET_SENDER.rpc(BucketSender.send, [name for name, rank in pairs if rank == number])
            for number in range(len(self._ranks.workers))
        ]
        # Without `may_stall`, a rank that waits for a hung sampler would count as hung too.
        sent = self._ranks.call_per_rank(calls, may_stall=True)
        receipts = [receipt for receipt, _ in sent]
        broken = {channel: why for _, errors in sent for channel, why in errors.items()}
        lost = {}
        for replica, futures in zip(replicas, receiving, strict=True):
            name, channels = replica.workers[0].name, self._channels[replica]
            try:
                for channel, future in zip(channels, futures, strict=True):
                    if channel in broken and not future.done():
                        raise SamplerLost(f"{name} did not receive the weights: {broken[channel]}")
                if replica.wait(futures) != [receipts[rank] for rank in channels.values()]:
                    raise SamplerLost(f"{name} received corrupted weights: the checksums differ.")
            except SamplerLost as error:
                lost[replica] = error
        return SyncResult(receipts[0].size, lost)

    def _cancel_on_failure(self, replica: RemoteSampler, futures: Sequence[Future[R]]) -> None:
        """If a sampler worker's call fails, cancel its channel to unblock the learner rank."""

        def cancel(name: str, rank: int, future: Future[R]) -> None:
            if future.exception():
                cancel_channel(self._ranks.workers[rank], name)

        for (name, rank), future in zip(self._channels[replica].items(), futures, strict=True):
            future.add_done_callback(partial(cancel, name, rank))


@dataclass
class BucketSender:
    """Sends the weights from one learner rank to the sampler workers connected to it.

    A rank that has no sampler still takes part in gathering the weights.
    """

    weights: ModelWeights
    dtypes: Mapping[str, torch.dtype]
    """The dtype in which the samplers store each weight."""
    rendezvous: Rendezvous
    bucket_mb: int
    device: torch.device
    channels: WeightChannels

    def connect(self, name: str) -> None:
        """Create the process group `name` with one sampler worker, and wait for it to join."""
        self.channels[name].connect(
            partial(create_pair_group, self.rendezvous, name, 0, self.device)
        )

    def send(self, names: Sequence[str]) -> tuple[TransferReceipt, dict[str, str]]:
        """Gather the trained weights, and send them over the named channels.

        Returns the receipt, and the error of each channel that broke.
        """
        channels = {name: self.channels[name] for name in names}
        sums = {}

        def gather() -> Iterator[Tensor]:
            for name, weight in self.weights.gathered(trained=True):
                if channels:
                    values = weight.detach().to(self.dtypes[name])
                    sums[name] = checksum(values)
                    yield values

        def send_bucket(values: Tensor) -> None:
            for channel in channels.values():
                channel.transfer(values)

        shapes = self.weights.shapes(trained=True)
        total = sum(shape.numel() * self.dtypes[name].itemsize for name, shape in shapes.items())
        bucket = _make_bucket(total if channels else 0, self.bucket_mb, self.device)
        send_in_buckets(gather(), bucket, send_bucket)
        broken = {name: channel.failure for name, channel in channels.items() if channel.failure}
        return TransferReceipt(total, {name: int(x) for name, x in sums.items()}), broken


@dataclass
class BucketReceiver:
    """Receives each full weight in a sampler worker, and keeps this worker's shard of it."""

    server: SamplerServer
    shapes: dict[str, torch.Size]
    """The unsharded shapes of the trained weights, in the order in which they are sent."""
    parameters: dict[str, Tensor]
    """The sampler's trainable parameters, which the received weights overwrite."""
    shard_of: PieceSelector | None
    """Selects this worker's slice of a full weight. None unless the sampler is tensor-parallel."""
    rendezvous: Rendezvous
    bucket_mb: int
    device: torch.device

    def connect(self, name: str) -> None:
        """Join the process group `name`, and wait for the learner rank that sends the weights."""
        self._channel = WeightChannel(self.rendezvous.timeout_seconds)
        self._channel.connect(partial(create_pair_group, self.rendezvous, name, 1, self.device))
        self._raise_if_broken()

    def receive(self) -> TransferReceipt:
        """Drop the sampler's caches, and overwrite its weights with those that arrive."""
        self.server.end_session()
        sums, shard_of, parameters = {}, self.shard_of, self.parameters

        def destinations() -> Iterator[Tensor]:
            for name, shape in self.shapes.items():
                whole = parameters[name].new_empty(shape) if shard_of else parameters[name]
                yield whole
                sums[name] = int(checksum(whole))
                if shard_of:
                    parameters[name].copy_(shard_of(name, whole))

        total = sum(x.numel() * parameters[name].itemsize for name, x in self.shapes.items())
        bucket = _make_bucket(total, self.bucket_mb, self.device)
        receive_in_buckets(destinations(), total, bucket, self._channel.transfer)
        self._raise_if_broken()
        return TransferReceipt(total, sums)

    def _raise_if_broken(self) -> None:
        if self._channel.failure:
            raise ConnectionError(f"The weights cannot be received: {self._channel.failure}")


def _make_bucket(size: int, megabytes: int, device: torch.device) -> Tensor:
    """Allocate a bucket of `megabytes`, or of the stream's `size` in bytes if that is less."""
    return torch.empty(min(size, megabytes * 2**20), dtype=torch.uint8, device=device)


def send_in_buckets(
    tensors: Iterable[Tensor], bucket: Tensor, send: Callable[[Tensor], None]
) -> None:
    """Copy the bytes of `tensors` into the bucket. Call `send` when it is full, and at the end."""
    filled = 0
    for tensor in tensors:
        rest = tensor.flatten().view(torch.uint8)
        while size := min(len(rest), len(bucket) - filled):
            bucket[filled : filled + size] = rest[:size]
            rest, filled = rest[size:], filled + size
            if filled == len(bucket):
                send(bucket)
                filled = 0
    if filled:
        send(bucket[:filled])


@torch.no_grad()
def receive_in_buckets(
    tensors: Iterable[Tensor], total: int, bucket: Tensor, receive: Callable[[Tensor], None]
) -> None:
    """Overwrite `tensors`, which have `total` bytes in all, with a `send_in_buckets` stream.

    `receive` fills the part of the bucket that it is given. Each tensor is complete before the next
    is taken from `tensors`.
    """
    unread, remaining = bucket[:0], total
    for tensor in tensors:
        rest = tensor.view(-1).view(torch.uint8)
        while len(rest):
            if not len(unread):
                unread = bucket[:remaining]
                receive(unread)
                remaining -= len(unread)
            size = min(len(rest), len(unread))
            rest[:size] = unread[:size]
            rest, unread = rest[size:], unread[size:]


def checksum(tensor: Tensor) -> Tensor:
    """Checksum a tensor by summing its bits as integers, which is exact on any device."""
    integers = torch.int16 if tensor.itemsize == 2 else torch.int32
    rows = tensor.detach().view(integers).sum(-1, dtype=integers).flatten()
    return (rows * torch.arange(1, len(rows) + 1, device=rows.device)).sum()
