"""Sets a service's allocator, garbage collector and threads for a stream of large messages."""

import ctypes
import gc
import platform
import sys

from rolltap._wire.channels import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def reuse_buffers() -> None:
    """Makes glibc keep freed buffers. By default it unmaps them, so each large message faults on every page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)  # the most that glibc allows
        mallopt(_M_TRIM_THRESHOLD, 64 * MIB)


def return_free_memory() -> None:
    """Gives back the free memory that lies between buffers in use. Other threads and large buffers cannot reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def collect_less() -> None:
    """Makes garbage collection rarer and cheaper. Call it once the service has started.

    Later collections skip the objects that exist by then, and the threshold is too high for every step to reach.
    """
    gc.collect()
    gc.freeze()
    gc.collect()  # a full collection waits for a quarter as many new objects as the last one kept, and this keeps none
    # With the default of 10 for the older generations, the cycles that long gRPC calls leave would stay for minutes.
    gc.set_threshold(10_000, 1, 1)


def switch_threads_sooner() -> None:
    """Lets the event loop take the GIL from a busy thread after 0.2 ms, not 5. It must after each system call."""
    sys.setswitchinterval(0.0002)
