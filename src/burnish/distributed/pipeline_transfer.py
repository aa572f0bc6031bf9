"""Point-to-point transfer of hidden states and their gradients between pipeline stages.

This also has the interfaces through which `burnish.codecs` compresses them.
"""

from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from burnish.distributed.collectives import ParallelAxis

Direction = Literal["forward", "backward"]


class BoundaryCodec:
    """Converts one micro-batch's tensors to bytes and back, at one boundary between layers.

    Hidden states go forward and their gradient goes backward, both float32 [rows, width]. The
    sender and the receiver each have an instance. This base class does not compress. Subclasses
    in `burnish.codecs` do, and may keep state from the forward pass for the backward pass.
    """

    def __init__(self, rows: int, width: int) -> None:
        self.rows, self.width = rows, width

    def size(self, direction: Direction) -> int:
        """Return the payload's size in bytes. Both ends can compute it, so no header is sent."""
        return 4 * self.rows * self.width

    def encode(self, values: Tensor, direction: Direction) -> Tensor:
        """Convert float32 [rows, width] to a uint8 payload."""
        return as_bytes(values)

    def decode(self, payload: Tensor, direction: Direction) -> Tensor:
        """Rebuild float32 [rows, width] from a payload."""
        return payload.view(torch.float32).view(self.rows, self.width)


class BoundaryHook(Protocol):
    """Compresses a micro-batch's hidden states between layers.

    In both methods, `rows` selects the micro-batch's tokens that this rank holds.
    """

    def codec_at(self, layer: int, rows: slice) -> BoundaryCodec | None:
        """Return the codec for the boundary before `layer`, or None if it is not compressed."""

    def between_layers(
        self, module: PreTrainedModel, layers: range, rows: slice
    ) -> AbstractContextManager[None]:
        """Return a context in which a forward pass compresses the boundaries inside `layers`."""


def as_bytes(*tensors: Tensor) -> Tensor:
    """Concatenate the tensors' bytes into one uint8 tensor. A single tensor is not copied."""
    parts = [tensor.flatten().contiguous().view(torch.uint8) for tensor in tensors]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class StageChannel:
    """A one-way connection to an adjacent pipeline stage.

    It creates the send or receive operations that an `Exchange` then starts.
    """

    def __init__(self, stages: ParallelAxis, peer: int, device: torch.device) -> None:
        self._group, self._peer, self._device = stages.group, peer, device
        self._bytes_sent = 0

    def prepare_send(self, payload: Tensor) -> dist.P2POp:
        self._bytes_sent += payload.nbytes
        return dist.P2POp(dist.isend, payload, group=self._group, group_peer=self._peer)

    def prepare_receive(self, size: int) -> dist.P2POp:
        """Return an operation that will receive `size` bytes into its `tensor` attribute."""
        payload = torch.empty(size, dtype=torch.uint8, device=self._device)
        return dist.P2POp(dist.irecv, payload, group=self._group, group_peer=self._peer)

    def pop_bytes_sent(self) -> int:
        """Return the bytes sent since the last call."""
        count, self._bytes_sent = self._bytes_sent, 0
        return count


class Exchange:
    """A batch of point-to-point sends and receives, started together so none blocks another."""

    def __init__(self, *operations: dist.P2POp) -> None:
        self._operations = list(operations)  # They keep their tensors alive.
        self._works = dist.batch_isend_irecv(self._operations) if operations else []

    def wait(self) -> None:
        """Wait for the whole batch. On a GPU, it is the current stream that waits."""
        while self._works:  # On gloo, a second wait for the same work would never return.
            self._works.pop().wait()
        self._operations = []


class StageChannels(NamedTuple):
    """One rank's connections to its adjacent pipeline stages, keyed by "forward" or "backward"."""

    outgoing: dict[Direction, StageChannel]
    incoming: dict[Direction, StageChannel]


def open_stage_channels(stages: ParallelAxis, is_ring: bool, device: torch.device) -> StageChannels:
    """Connect adjacent stages in both directions. All ranks must call this.

    With `is_ring`, the last stage is also connected to the first, for an interleaved schedule.
    """
    # NCCL creates a group's communicator in its first operation, which must include every rank.
    stages.sum(torch.zeros(1, device=device))
    channels = StageChannels({}, {})
    steps: dict[Direction, int] = {"forward": 1, "backward": -1}
    for direction, step in steps.items():
        for side, peer in zip(channels, (stages.index + step, stages.index - step), strict=True):
            if is_ring or 0 <= peer < stages.size:
                side[direction] = StageChannel(stages, peer % stages.size, device)
    return channels
