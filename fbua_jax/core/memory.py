"""The allocator's settings, which a program may choose but a library may not."""

import ctypes
import platform

_OPTIONS = {-8: 1, -4: 0, -1: 2**31 - 1}  # M_ARENA_MAX, M_MMAP_MAX, M_TRIM_THRESHOLD


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, or it maps a step's working memory afresh at every call.

    Call it before threads start: only the first arena holds blocks of any size.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
