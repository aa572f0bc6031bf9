"""Sharded checkpoints through `torch.distributed.checkpoint`. Any layout can read them back.

That library's default files are pickles. These are safetensors files instead, and each header
records the offsets of its shards.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.weights import local

FILE_BYTES = 2**27
"""The approximate size of one file. The writer holds two extra copies of a file in memory."""


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors to host memory, so that they can be written while training continues."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def write(tensors: dict[str, Tensor], folder: Path, group: dist.ProcessGroup | None) -> None:
    """Write each rank's shards to `folder`.

    All ranks of `group` must call this, and training must not use that group until it returns.
    """
    sizes = {name: local(tensor).nbytes for name, tensor in tensors.items()}
    all_sizes = ParallelAxis.of(group).gather_objects(sizes)
    sizes = {name: size for own in reversed(all_sizes) for name, size in own.items()}
    starts = accumulate(sizes.values(), initial=0)
    files = {name: 1 + start // FILE_BYTES for name, start in zip(sizes, starts, strict=False)}
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    with _unwrap_errors():
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=group is None)


def list_tensors(folder: Path) -> dict[str, Tensor]:
    """Return a meta tensor, with the full shape and the dtype, for each tensor in a checkpoint."""
    found = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    return {
        name: torch.empty(stored.size, dtype=stored.properties.dtype, device="meta")
        for name, stored in found.items()
        if isinstance(stored, TensorStorageMetadata)
    }


def read(tensors: dict[str, Tensor], folder: Path) -> None:
    """Load the checkpoint into `tensors`. Each rank reads its own shards, with no collectives."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    found = reader.read_metadata().state_dict_metadata
    for name, tensor in tensors.items():
        stored = found.get(name)
        shards = stored.chunks if isinstance(stored, TensorStorageMetadata) else []
        # `dcp.load` would silently leave the values of a missing shard unchanged.
        if sum(math.prod(shard.sizes) for shard in shards) != tensor.numel():
            raise ValueError(f"its shards do not add up to `{name}`")
    with _unwrap_errors():
        dcp.load(tensors, storage_reader=reader, no_dist=True)


@contextmanager
def _unwrap_errors() -> Iterator[None]:
    """Replace a `CheckpointException` with the original error of the lowest rank that failed.

    `CheckpointException` is a `BaseException`, so `except Exception` would not catch it.
    """
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        yield
    except dcp.CheckpointException as error:
        raise min(error.failures.items())[1][0] from None
