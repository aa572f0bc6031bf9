"""Retries work with smaller budgets after it runs out of memory (OOM)."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from burnish.errors import OutOfMemory, is_out_of_memory
from burnish.model.device import release_memory

log = logging.getLogger(__name__)

T = TypeVar("T")


def retry_on_oom(
    work: Callable[[], T], shrink: Callable[[], str | None], device: torch.device
) -> T:
    """Return `work()`, calling `shrink` and trying again each time that it runs out of memory.

    `work` must be safe to repeat, so it must not change any weight. `shrink` reduces the memory
    that `work` needs, and returns the equivalent config override for the warning. If it returns
    None, nothing is left to reduce, and this raises `OutOfMemory`.
    """
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if (setting := shrink()) is None:
                raise OutOfMemory(
                    "The device is out of memory, even for one sequence at a time. Free some "
                    "memory or set train.activation_checkpointing=true, and start the same run "
                    "again. Otherwise, start a new run with shorter sequences or a smaller model."
                ) from error
        # Free memory outside the `except` block. Inside it, the traceback keeps the failed
        # attempt's tensors alive.
        gc.collect()
        release_memory(device)
        log.warning("The device ran out of memory. Retrying with %s.", setting)
