"""A checkpoint in parts, by `torch.distributed.checkpoint`. It is read under any layout.

Its usual files are pickles. These are safetensors, each with its parts' offsets in its header.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.dtensor import local

FILE_BYTES = 2**27
"""About. The writer makes two more copies of a file in memory."""


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies in host memory, which can be written while training goes on."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def write(tensors: dict[str, Tensor], folder: Path, group: dist.ProcessGroup | None) -> None:
    """All the ranks of `group` call this. Training must not use that group meanwhile."""
    sizes = {name: local(tensor).nbytes for name, tensor in tensors.items()}
    every = ParallelAxis(group, group.size() if group else 1).everyone(sizes)
    files = _files_of({name: size for own in reversed(every) for name, size in own.items()})
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    with _plainly():
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=group is None)


def _files_of(sizes: Mapping[str, int]) -> dict[str, int]:
    starts = accumulate(sizes.values(), initial=0)
    return {name: 1 + start // FILE_BYTES for name, start in zip(sizes, starts, strict=False)}


def read(tensors: dict[str, Tensor], folder: Path) -> None:
    """Overwrite `tensors`. Each rank reads its own parts, and waits for no other."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    found = reader.read_metadata().state_dict_metadata
    for name, tensor in tensors.items():
        stored = found.get(name)
        parts = stored.chunks if isinstance(stored, TensorStorageMetadata) else []
        # What no file holds would be left as it was, with no error.
        if sum(math.prod(part.sizes) for part in parts) != tensor.numel():
            raise ValueError(f"its shards do not add up to `{name}`")
    with _plainly():
        dcp.load(tensors, storage_reader=reader, no_dist=True)


@contextmanager
def _plainly() -> Iterator[None]:
    """With the first rank's own error, in place of one that `except Exception` would miss."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        yield
    except dcp.CheckpointException as error:
        raise min(error.failures.items())[1][0] from None
