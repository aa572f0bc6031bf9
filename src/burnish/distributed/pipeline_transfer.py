"""What crosses from one pipeline stage to another, and how."""

from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Literal, NamedTuple, get_args

import torch
import torch.distributed as dist
from torch import Tensor

Direction = Literal["forward", "backward"]


class BoundaryCodec:
    """The seam: one micro-batch at one boundary, as bytes. Each end has its own.

    Hidden states go forward, and their gradient goes backward, both float32 [rows, width].
    This one sends them as they are. Those in `codecs/` may keep what the way back will need.
    """

    def __init__(self, rows: int, width: int) -> None:
        self.rows, self.width = rows, width

    def size(self, way: Direction) -> int:
        """In bytes. Both ends know it beforehand, so no header is sent."""
        return 4 * self.rows * self.width

    def encode(self, values: Tensor, way: Direction) -> Tensor:
        return as_bytes(values)

    def decode(self, payload: Tensor, way: Direction) -> Tensor:
        return payload.view(torch.float32).view(self.rows, self.width)


def as_bytes(*tensors: Tensor) -> Tensor:
    """One after the other. A single one is not copied."""
    parts = [tensor.flatten().contiguous().view(torch.uint8) for tensor in tensors]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class StageChannel:
    """From one rank to another. It has a group to itself, so no message waits behind another's."""

    def __init__(self, group: dist.ProcessGroup, peer: int, device: torch.device) -> None:
        self._group, self._peer, self._device = group, peer, device
        self._under_way: deque[dist.Work | None] = deque()
        self._count = 0

    def send(self, payload: Tensor) -> None:
        """This does not wait."""
        self._under_way.append(dist.isend(payload, self._peer, self._group))
        self._count += payload.nbytes

    def take_count(self) -> int:
        """The bytes sent since this was last called."""
        count, self._count = self._count, 0
        return count

    def flush(self, but: int = 0) -> None:
        """Wait for all but the newest messages, which frees their memory."""
        while len(self._under_way) > but:
            _wait(self._under_way.popleft())

    def expect(self, size: int) -> Callable[[], Tensor]:
        """Start to receive the next message. Gives what waits for it."""
        payload = torch.empty(size, dtype=torch.uint8, device=self._device)
        work = dist.irecv(payload, self._peer, self._group)

        def arrival() -> Tensor:
            _wait(work)
            return payload

        return arrival


class StageChannels(NamedTuple):
    leaving: dict[Direction, StageChannel]
    arriving: dict[Direction, StageChannel]


def open_edges(
    rings: Sequence[Sequence[int]], closed: bool, device: torch.device, timeout: timedelta
) -> StageChannels:
    """All ranks call this. A ring has a rank of each stage. If `closed`, its ends are joined."""
    edges, rank = StageChannels({}, {}), dist.get_rank()
    pairs = (
        pair for ring in rings for pair in zip(ring, [*ring[1:], *ring[:closed]], strict=False)
    )
    for pair in pairs:
        for way, (sender, receiver) in zip(get_args(Direction), (pair, pair[::-1]), strict=True):
            group = dist.new_group(sorted(pair), timeout)
            # NCCL connects at the first message, and both ends stand still until it has.
            if rank == sender:
                edges.leaving[way] = StageChannel(group, receiver, device)
                dist.send(torch.zeros(1, device=device), receiver, group)
            elif rank == receiver:
                edges.arriving[way] = StageChannel(group, sender, device)
                dist.recv(torch.zeros(1, device=device), sender, group)
    return edges


def _wait(work: dist.Work | None) -> None:
    assert work
    work.wait()
