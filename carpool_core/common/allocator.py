"""Garbage collector and malloc tuning for carpool's own processes, not for programs that import it."""

import atexit
import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt parameters from glibc's malloc.h


def tune_allocator() -> None:
    """Raise the garbage collection and glibc malloc thresholds, and skip the collection at exit."""
    gc.set_threshold(50_000)  # imports allocate many objects and little garbage
    atexit.register(gc.freeze)  # the collection at exit would take 0.25 s
    # By default glibc returns each freed vector to the kernel, which must zero new pages for the next.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)
