"""Running out of memory: trying again with less, and saying so when there is no less."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from burnish.errors import OutOfMemory, is_shortage
from burnish.model.device import release_memory

log = logging.getLogger(__name__)

T = TypeVar("T")


def retry_on_oom(
    work: Callable[[], T], shrink: Callable[[], str | None], device: torch.device
) -> T:
    """The result of `work`, which must change no weight and be safe to repeat.

    `shrink` makes it need less, and returns the setting to that effect, or None if it cannot.
    """
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_shortage(error):
                raise
            if (setting := shrink()) is None:
                raise OutOfMemory(
                    "The device is out of memory, even for one sequence at a time. Free some and "
                    "start the same run again; or set train.activation_checkpointing=true; or "
                    "start a new run with shorter sequences or a smaller model."
                ) from error
        # Only here has the traceback let go of the failed attempt's tensors.
        gc.collect()
        release_memory(device)
        log.warning("The device ran out of memory. Going on as with %s.", setting)
