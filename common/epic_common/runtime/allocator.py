"""Tuning of the memory allocator, which is process-wide and so left to entry points."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from unmapping each large tensor, whose pages would be faulted in again.

    The setting speeds up CPU inference and training, raises peak memory, and persists until the
    process exits. Only the commands call this function, not the library.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold_option = -1
        mmap_max_option = -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold_option, 2**31 - 1)
        libc.mallopt(mmap_max_option, 0)
