"""Keeps small parts inside their database records, and large parts in files. Every call blocks, so use a thread.

A record is the part's SHA-256, followed by either "=" and the part, or "@" and the name of its file.

A file is <session id>/<part name>.<SHA-256>.<hour since the epoch>. The digest lets an append that lost a race reuse
its file, and keeps it from overwriting the winner's file. The hour separates appends from sweeps without a lock: an
append uses only names with the current hour and commits within COMMIT_SECONDS, and a sweep removes only files whose
hour is at least two hours back.
"""

import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from rolltap.router.store.reserve import Reserve
from rolltap.serving.process.fsync import sync
from rolltap.serving.process.private_files import PRIVATE_FOLDER, open_private

INLINE_BYTES = 256 * 1024
COMMIT_SECONDS = 1800

_DIGEST_BYTES = 32
_INLINE, _FILE = b"=", b"@"


class DamagedError(Exception):
    """The message says what is wrong with the part."""


class PartFiles:
    def __init__(self, folder: Path, reserve: Reserve) -> None:
        self.folder = folder
        self._reserve = reserve

    def pack(self, session_id: str, parts: Mapping[str, bytes]) -> dict[str, bytes]:
        """Returns each part's record, after writing the large parts to files and syncing them."""
        records = {name: self._record(session_id, name, data) for name, data in parts.items()}
        if any(map(file_name, records.values())):
            sync(self.folder / session_id)
            sync(self.folder)
        return records

    def _record(self, session_id: str, name: str, data: bytes) -> bytes:
        digest = sha256(data).digest()
        if len(data) <= INLINE_BYTES:
            return digest + _INLINE + data
        hour = _hour()
        path = self.folder / session_id / f"{name}.{digest.hex()}.{hour}"
        if not path.exists():
            self._reserve.check_room(len(data))
            draft = path.with_name(f"{name}.draft-{secrets.token_hex(8)}.{hour}")
            try:
                with _create(draft) as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        return digest + _FILE + path.name.encode()

    def unpack(self, session_id: str, record: bytes) -> bytes:
        if not record:
            raise DamagedError("the store has no record of it")
        if name := file_name(record):
            try:
                data = (self.folder / session_id / name).read_bytes()
            except FileNotFoundError:
                raise DamagedError("its file is missing") from None
        else:
            data = record[_DIGEST_BYTES + 1 :]
        if sha256(data).digest() != record[:_DIGEST_BYTES]:
            raise DamagedError("it does not match its checksum")
        return data

    def session_ids(self) -> Iterator[str]:
        with os.scandir(self.folder) as entries:
            yield from (entry.name for entry in entries)

    def files(self, session_id: str) -> list[str]:
        try:
            return [path.name for path in (self.folder / session_id).iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def settled_files(self, session_id: str) -> list[str]:
        """Returns the session's files that are too old for any running append to commit."""
        latest = _hour() - 2
        hours = {name: name.rpartition(".")[2] for name in self.files(session_id)}
        return [name for name, hour in hours.items() if hour.isdecimal() and int(hour) <= latest]

    def remove(self, session_id: str, names: Iterable[str]) -> None:
        for name in names:
            (self.folder / session_id / name).unlink(missing_ok=True)
        with suppress(OSError):  # the folder still has files, or is already gone
            (self.folder / session_id).rmdir()


def file_name(record: bytes) -> str | None:
    if record[_DIGEST_BYTES : _DIGEST_BYTES + 1] != _FILE:
        return None
    name = record[_DIGEST_BYTES + 1 :].decode(errors="replace")
    return name if name.isprintable() and "/" not in name else None


def part_name(file: str) -> str:
    return file.partition(".")[0]


def _create(path: Path) -> BinaryIO:
    while True:
        path.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        with suppress(FileNotFoundError):  # retry if a sweep removed the folder while it was empty
            return open(path, "xb", opener=open_private)


def _hour() -> int:
    return int(time.time() // 3600)
