"""Decoding passes as CUDA graphs: one launch a token, where eager PyTorch makes thousands."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from burnish.model.kv_cache import DecodeMetadata

_BUCKET_STEP = 32

Replay = Callable[[], Tensor]


class Capture(Protocol):
    def __call__(self, work: Callable[[], Tensor]) -> Replay:
        """Record the operations of `work` without doing them. A replay does them, on the same
        tensors, and gives the same tensor as its result."""


class CudaCapture:
    """Its graphs never run at once, so they share their memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Tensor]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` leaves its own stream current when a capture fails; this undoes that.
        usual = torch.cuda.stream(torch.cuda.current_stream())
        with usual, torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def never_waiting(work: Callable[[], Tensor]) -> Replay:
    """A `Capture` that only runs `work` again, and raises where the host would wait for the GPU.

    Such a wait fails a real capture, from which torch's allocator does not always recover.
    """

    def replay() -> Tensor:
        usual = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            return work()
        finally:
            torch.cuda.set_sync_debug_mode(usual)

    return replay


@dataclass
class _Bucket:
    tokens: Tensor
    seats: DecodeMetadata
    replay: Replay | None = None


class Graphs:
    """A graph for each size of batch that comes up. It reads its inputs from fixed tensors."""

    def __init__(self, capture: Capture, device: torch.device) -> None:
        self._capture = capture
        self._device = device
        self._buckets: dict[int, _Bucket] = {}
        self._rows = 0

    @staticmethod
    def bucket(rows: int) -> int:
        """8, 16, then multiples of 32."""
        step = 8 if rows <= 16 else _BUCKET_STEP
        return -(-rows // step) * step

    def seat(self, seats: DecodeMetadata) -> None:
        """`seats` are padded to a bucket's size."""
        self._rows = len(seats.lengths)
        if bucket := self._buckets.get(self._rows):
            for fixed, table in zip(bucket.seats, seats, strict=True):
                fixed.copy_(table)
        else:
            tokens = torch.zeros(self._rows, dtype=torch.long, device=self._device)
            self._buckets[self._rows] = _Bucket(
                tokens, DecodeMetadata(*(x.to(self._device) for x in seats))
            )

    def run(self, work: Callable[[Tensor, DecodeMetadata], Tensor], tokens: Tensor) -> Tensor:
        """`work(tokens, seats)`, which must be the same function each time."""
        bucket = self._buckets[self._rows]
        bucket.tokens[: len(tokens)] = tokens
        if bucket.replay is not None:
            return bucket.replay()[: len(tokens)]
        # A size's first pass is eager, since kernels cannot be compiled or loaded in a capture.
        result = work(bucket.tokens, bucket.seats)
        bucket.replay = self._capture(lambda: work(bucket.tokens, bucket.seats))
        return result[: len(tokens)]
