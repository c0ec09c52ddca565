"""The spool's files. Every call blocks, and one thread makes them all.

A file is a series of blocks: a length and a CRC-32, each 4 bytes and little-endian, and then a SpoolBlock. Its router
holds a lock on it, which the kernel releases when that router dies. Any router that shares the folder may adopt it.
"""

import errno
import fcntl
import logging
import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from rolltap._wire.channels import MIB
from rolltap._wire.codec.writes import Encoded
from rolltap._wire.ids import new_id
from rolltap.serving.process.fsync import sync
from rolltap.serving.process.private_files import PRIVATE_FOLDER, open_private
from rolltap.v1.spool_store_pb2 import SpoolBlock, SpoolEntry

log = logging.getLogger(__name__)

MAX_BYTES = 1024 * MIB  # of one router's files
FILE_BYTES = 16 * MIB  # a file past this size gets no more entries
_SUFFIX = ".v1"
_HEADER = struct.Struct("<II")


@dataclass(eq=False)
class _File:
    path: Path
    descriptor: int
    size: int = 0  # where its last whole block ends
    entries: int = 0
    unfinished: set[int] = field(default_factory=set)

    def append(self, block: bytes) -> None:
        """Writes after the last whole block, and so over any block that a kill or a full disk cut short."""
        data, at = memoryview(_HEADER.pack(len(block), crc32(block)) + block), self.size
        while data:
            written = os.pwrite(self.descriptor, data, at)
            data, at = data[written:], at + written
        self.size = at


class Place(NamedTuple):
    file: _File
    number: int


class SpoolFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[Path, _File] = {}  # oldest first
        self._current: _File | None = None

    @property
    def nbytes(self) -> int:
        """Any thread may read this."""
        return sum(file.size for file in list(self._files.values()))

    def append(self, entries: Sequence[Encoded]) -> list[Place]:
        """Writes encoded SpoolEntries as one block, and syncs it. After an OSError, none of them has a place."""
        if self.nbytes >= MAX_BYTES:
            raise OSError(errno.EFBIG, f"the spool has reached its limit of {MAX_BYTES // MIB} MiB")
        # A file whose write or sync fails gets no more entries, since a hole in it would hide them.
        file, self._current = self._current or self._create(), None
        fields = (entry.inside(SpoolBlock(), SpoolBlock.ENTRIES_FIELD_NUMBER) for entry in entries)
        try:
            file.append(b"".join(buffer for each in fields for buffer in each.buffers))
            os.fsync(file.descriptor)
        except OSError:
            self.finish([])  # removes the file if it holds nothing else
            raise
        numbers = range(file.entries, file.entries + len(entries))
        file.entries = numbers.stop
        file.unfinished.update(numbers)
        self._current = file if file.size < FILE_BYTES else None
        return [Place(file, number) for number in numbers]

    def finish(self, places: Iterable[Place]) -> None:
        """Notes that entries are no longer needed, and removes the files that have no others.

        The notes are not synced, and a failure is ignored: such an entry is merely sent again.
        """
        finished = defaultdict(list)
        for file, number in places:
            file.unfinished.remove(number)
            finished[file].append(number)
        for file in list(self._files.values()):
            with suppress(OSError):
                if not file.unfinished:
                    file.path.unlink(missing_ok=True)
                    self._release(file)
                elif file in finished:
                    file.append(SpoolBlock(finished=finished[file]).SerializeToString())

    def adopt(self) -> list[tuple[Place, SpoolEntry]]:
        """Takes over the files of routers that have stopped or died, and returns their unfinished entries."""
        found = []
        for path in sorted(set(self.folder.glob(f"*{_SUFFIX}")) - self._files.keys()):
            try:
                if file := self._lock(path, 0):
                    found += self._read(file)
            except FileNotFoundError:
                continue  # its router has just removed it
            except OSError as failure:
                log.warning("cannot read %s, whose records are not stored yet: %s", path, failure.strerror)
        return found

    def close(self) -> None:
        for file in list(self._files.values()):
            self._release(file)

    def _create(self) -> _File:
        self.folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        while not (file := self._lock(self.folder / f"{new_id()}{_SUFFIX}", os.O_CREAT | os.O_EXCL)):
            pass  # another router adopted the empty file before this one locked it
        sync(self.folder)
        sync(self.folder.parent)
        return file

    def _lock(self, path: Path, flags: int) -> _File | None:
        """Opens a file for this router alone. Returns None if another router has it, or has removed it."""
        descriptor = open_private(str(path), os.O_RDWR | flags)
        try:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_nlink:
                    self._files[path] = _File(path, descriptor)
        finally:
            if path not in self._files:
                os.close(descriptor)
        return self._files.get(path)

    def _read(self, file: _File) -> list[tuple[Place, SpoolEntry]]:
        try:
            with open(file.descriptor, "rb", closefd=False) as reader:
                data = memoryview(reader.read())
        except OSError:
            self._release(file)  # or `finish` would remove it as empty
            raise
        entries: list[SpoolEntry] = []
        finished: set[int] = set()
        while (start := file.size + _HEADER.size) <= len(data):
            length, checksum = _HEADER.unpack_from(data, file.size)
            content = data[start : start + length]
            if not 0 < len(content) == length or crc32(content) != checksum:
                break
            block = SpoolBlock.FromString(content.tobytes())
            entries += block.entries
            finished.update(block.finished)
            file.size = start + length
        if rest := len(data) - file.size:
            log.warning(
                "the last %d bytes of %s are skipped: a write was cut short, or they are damaged", rest, file.path
            )
        file.unfinished = set(range(len(entries))) - finished
        return [(Place(file, number), entries[number]) for number in sorted(file.unfinished)]

    def _release(self, file: _File) -> None:
        if self._current is file:
            self._current = None
        os.close(self._files.pop(file.path).descriptor)
