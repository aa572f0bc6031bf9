"""glibc returns each large freed block to the kernel, and the next tensor faults it in again."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEPING = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
# Once set, glibc's thresholds no longer grow by themselves. These are where they would end up.
_USUAL = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 65536}
_for_life = ExitStack()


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
        _grow_in_huge_pages(libc)
        yield
    finally:
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def keep_freed_memory() -> None:
    """The same, for the rest of the process's life."""
    _for_life.enter_context(keeping_freed_memory())


def return_freed_memory() -> None:
    """The opposite, for good. Left to itself, glibc does not reuse the block that one sharded
    layer was gathered into for the next, and so ends up holding the whole model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**19)


def _grow_in_huge_pages(libc: ctypes.CDLL) -> None:
    """Mark the addresses that the heap will grow into. They take no memory until written to.

    A huge page is one fault in place of 512. If the system refuses, nothing is lost but that.
    """
    size = psutil.virtual_memory().total // 2
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(size)):
        start = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
