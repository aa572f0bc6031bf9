"""CUDA graphs for decoding: one launch per step, where eager PyTorch makes thousands."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.model.kv_cache import BatchMetadata

Replay = Callable[[], Tensor]
"""A function that replays a graph. Every call uses the same input and output tensors."""
Capture = Callable[[Replay], Replay]
"""Records a function's operations as a graph, without running them."""


class CudaCapture:
    """Captures real CUDA graphs. They never run concurrently, so they share one memory pool."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Tensor]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # If a capture fails, `torch.cuda.graph` leaves its own stream current. Restore ours.
        previous = torch.cuda.stream(torch.cuda.current_stream())
        with previous, torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def forbid_host_sync(work: Callable[[], Tensor]) -> Replay:
    """A `Capture` that runs `work` eagerly, and raises an error if the host syncs with the GPU.

    Try it before a real capture. A sync would fail that capture, and PyTorch's allocator does not
    always recover from such a failure.
    """

    def replay() -> Tensor:
        previous = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that this is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            return work()
        finally:
            torch.cuda.set_sync_debug_mode(previous)

    return replay


@dataclass
class _Bucket:
    """The static input tensors and the CUDA graph for one padded batch shape."""

    tokens: Tensor
    metadata: BatchMetadata
    replay: Replay | None = None


class DecodeGraphs:
    """Runs decode steps as CUDA graphs, capturing one for each padded batch shape on first use.

    The graphs stay valid until a tensor that they read changes its address, which `bind` detects.
    """

    def __init__(self, create_capture: Callable[[], Capture], device: torch.device) -> None:
        self._create_capture, self._device = create_capture, device
        self._addresses: list[int] | None = None
        self._buckets: dict[tuple[int, int], _Bucket] = {}
        self._capture: Capture
        self._current: _Bucket

    def bind(self, tensors: Iterable[Tensor]) -> None:
        """Declare the weights and cache tensors that the next steps read. Call it before any step.

        A graph holds their addresses, so all graphs are discarded if any of those has changed.
        """
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._addresses:
            # PyTorch cannot reuse a memory pool after the last of its graphs is gone.
            self._addresses, self._buckets, self._capture = addresses, {}, self._create_capture()

    @staticmethod
    def padded_shape(rows: int, pages: int) -> tuple[int, int]:
        """Round rows up to 8, 16 or a multiple of 32, and pages to 16 times a power of 8."""
        step, width = 8 if rows <= 16 else 32, 16
        while width < pages:
            width *= 8
        return -(-rows // step) * step, width

    def set_batch(self, metadata: BatchMetadata) -> None:
        """Pad the metadata of a decode step, and copy it into the inputs of that shape's graph."""
        shape = self.padded_shape(*metadata.page_tables.shape)
        metadata = metadata.padded(*shape)
        if shape in self._buckets:
            pairs = zip(self._buckets[shape].metadata.tensors, metadata.tensors, strict=True)
            for static, table in pairs:
                static.copy_(table)
        else:
            tokens = torch.zeros(shape[0], dtype=torch.long, device=self._device)
            self._buckets[shape] = _Bucket(tokens, metadata.to(self._device))
        self._current = self._buckets[shape]

    def run(self, work: Callable[[Tensor, BatchMetadata], Tensor], tokens: Tensor) -> Tensor:
        """Run the decode step `work` by replaying its graph, which is captured on first use.

        Every call must pass an equivalent `work`, because a replay ignores that argument.
        """
        bucket = self._current
        bucket.tokens[: len(tokens)] = tokens
        if bucket.replay is not None:
            return bucket.replay()[: len(tokens)]
        # The first step at each size is eager, because a capture cannot compile or load kernels.
        result = work(bucket.tokens, bucket.metadata)
        bucket.replay = self._capture(lambda: work(bucket.tokens, bucket.metadata))
        return result[: len(tokens)]
