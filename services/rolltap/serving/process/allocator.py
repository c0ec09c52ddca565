"""Sets a service's allocator and garbage collector for a stream of large messages."""

import ctypes
import gc
import platform

from rolltap._wire.channels import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def reuse_buffers() -> None:
    """By default glibc gives a message's memory back to the system, and the next one takes a fault on each page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)  # the most that glibc allows
        mallopt(_M_TRIM_THRESHOLD, 64 * MIB)


def collect_less() -> None:
    """Call it once the service has started. No collection visits what exists by then, or runs within each step."""
    gc.collect()
    gc.freeze()
    # With the usual 10 for the older generations, the cycles that gRPC leaves of long calls would stay for minutes.
    gc.set_threshold(10_000, 1, 1)
