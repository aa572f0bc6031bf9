"""`DataPosition`: where a forked run starts to read its training tasks."""

import base64
import zlib

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict


class DataPosition(BaseModel):
    """Where a `TaskSampler` starts in its task order. The default is the start of the data."""

    model_config = ConfigDict(frozen=True)

    step: int = 0
    """The number of batches read before the fork: the step that the run was forked from, plus the
    extra batches that dynamic sampling had read by then."""
    offset: int = 0
    """The index in the task order at which reading continues after `step`."""
    epoch: int = 0
    """The epoch whose shuffle each queue starts with."""
    already_read: tuple[str, ...] = ()
    """For each of `TaskSampler`'s queues, a mask of the tasks that the parent run has already read,
    encoded with `encode_mask`. The queue's first epoch skips them."""


def encode_mask(mask: NDArray[np.bool_]) -> str:
    """Encode a mask as short text, to store it in JSON."""
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()


def decode_mask(text: str, length: int) -> NDArray[np.bool_]:
    """Decode the result of `encode_mask`, for a mask of this length."""
    packed = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.unpackbits(packed, count=length).astype(bool)
