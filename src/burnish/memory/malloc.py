"""Tune glibc's malloc for CPU tensors. On other C libraries, these functions do nothing.

By default glibc returns each large freed block to the kernel, so the next tensor has to page-fault
that memory in again. See mallopt(3) for the options.
"""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEP_OPTIONS = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
# The options to restore on exit. Once a threshold is set, glibc no longer raises it automatically,
# so these are the values that it would eventually reach, not its initial ones.
_DEFAULT_OPTIONS = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 65536}
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def disable_malloc_trim() -> None:
    """Keep freed memory in the process from now on, so that tensors can reuse it."""
    if _IS_GLIBC:
        libc = ctypes.CDLL(None)
        for option, value in _KEEP_OPTIONS.items():
            libc.mallopt(option, value)
        _request_huge_pages(libc)


@contextmanager
def malloc_trim_disabled() -> Iterator[None]:
    """Apply `disable_malloc_trim` within this context, and return the freed memory at its end."""
    try:
        disable_malloc_trim()
        yield
    finally:
        if _IS_GLIBC:
            libc = ctypes.CDLL(None)
            for option, value in _DEFAULT_OPTIONS.items():
                libc.mallopt(option, value)
            libc.malloc_trim(0)


def return_freed_memory() -> None:
    """Make glibc return large freed blocks to the kernel from now on.

    A later `malloc_trim_disabled` overrides this. A sharded model needs it: by default, glibc does
    not reuse one all-gathered layer's memory for the next layer, so the process ends up holding the
    whole model.
    """
    if _IS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**19)


def _request_huge_pages(libc: ctypes.CDLL) -> None:
    """Request transparent huge pages for the addresses that the heap will grow into.

    They take no memory until they are written to. A huge page needs one page fault instead of 512.
    If the system refuses, only that speed-up is lost.
    """
    size = psutil.virtual_memory().total // 2
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(size)):
        start = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
