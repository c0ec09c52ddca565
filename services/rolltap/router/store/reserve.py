"""Disk space that is held back for the writes that end a full disk. Every call blocks, so use a thread."""

import errno
import fcntl
import os
import random
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rolltap._wire.channels import MIB
from rolltap.serving.process.private_files import open_private

RESERVE_BYTES = 16 * MIB
_FILLING = random.randbytes(MIB // 4)  # zeros would take no space on a file system that compresses


class Reserve:
    """A file that only takes up space. Routers that share a folder share the file, and its lock orders their calls."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def spare(self) -> int:
        """Refills the reserve as far as it can, and returns the bytes that ordinary writes may take."""
        self.refill()
        disk = shutil.disk_usage(self._path.parent)
        if not disk.total:  # some network file systems report no size
            return sys.maxsize
        return max(disk.free - self._missing(), 0)

    def is_needed(self) -> bool:
        """Whether the disk has less free space than the reserve holds."""
        return shutil.disk_usage(self._path.parent).free < RESERVE_BYTES - self._missing()

    def check_room(self, nbytes: int) -> None:
        if nbytes > self.spare():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Frees the reserve for the block, and then takes back what is left of it."""
        with ExitStack() as stack:
            with suppress(OSError):  # without a reserve, the block may still find room
                stack.callback(self.refill)
                file = stack.enter_context(self._path.open("r+b"))
                fcntl.flock(file, fcntl.LOCK_SH)
                file.truncate(0)
            yield

    def _missing(self) -> int:
        try:
            return max(RESERVE_BYTES - self._path.stat().st_size, 0)
        except FileNotFoundError:
            return RESERVE_BYTES

    def refill(self) -> None:
        """Ends early if the disk is full, or if the reserve is lent or being refilled elsewhere."""
        with suppress(OSError):
            if self._missing():
                with open(self._path, "ab", buffering=0, opener=open_private) as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    while missing := self._missing():
                        file.write(_FILLING[:missing])
