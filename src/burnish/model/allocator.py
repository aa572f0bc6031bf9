"""glibc returns each large freed block to the kernel, and the next tensor faults it in again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_KEEPING = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
_DEFAULTS = {_M_TRIM_THRESHOLD: 128 * 1024, _M_MMAP_MAX: 65536}


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Within this, the process keeps what it frees, for its next tensors. See mallopt(3)."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in _KEEPING.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in _DEFAULTS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
