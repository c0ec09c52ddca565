"""Keeps what the router owes the telemetry service on disk until it is stored, and resends what a dead router left.

Entries that arrive during one write to the disk share the next, so a busy router makes few syncs. If the disk fails,
the entries are still sent, and count as safe once the telemetry service has them.
"""

import asyncio
import copy
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias, TypeVar

from rolltap._wire.channels import MIB
from rolltap._wire.codec.writes import Encoded
from rolltap._wire.sender import Sender
from rolltap.router.generation.spool_files import Place, SpoolFiles
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks
from rolltap.v1.spool_store_pb2 import SpooledCapture, SpoolEntry
from rolltap.v1.telemetry_pb2 import RequestRecord, WriteRequest

log = logging.getLogger(__name__)

T = TypeVar("T")

_BLOCK_BYTES = 8 * MIB
_MAX_UNWRITTEN_BYTES = 64 * MIB
_TIDY_SECONDS = 0.5
_WARNING_SECONDS = 60


@dataclass(eq=False, slots=True)
class Entry:
    tried: bool = False  # whether its write to the disk has ended, well or badly
    place: Place | None = None
    finished: bool = False

    @property
    def safe(self) -> bool:
        return self.finished or self.place is not None


LeftCaptures: TypeAlias = list[tuple[Entry, SpooledCapture]]


class RecordSpool:
    """Owns `sender`, and closes it."""

    def __init__(self, folder: Path, sender: Sender) -> None:
        self.files = SpoolFiles(folder)
        self._sender = sender
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "spool")
        self._tasks = Tasks(stops_service("a task that spools records"))
        # Each entry with its encoded SpoolEntry, and what to do after its write.
        self._unwritten: deque[tuple[Entry, Encoded, Callable[[], None] | None]] = deque()
        self._unwritten_bytes = 0
        self._writing = False
        self._failing = False
        self._next_warning = 0.0
        self._finished: list[Place] = []
        self._progress = asyncio.Event()
        self._tasks.start(self._keep_tidying())

    @property
    def full(self) -> bool:
        return self._sender.full or self._unwritten_bytes >= _MAX_UNWRITTEN_BYTES

    def send(self, request_id: str, write: Encoded) -> Entry:
        """Spools a WriteRequest, and then delivers it."""
        entry, encoded = Entry(), write.inside(SpoolEntry(request_id=request_id), SpoolEntry.WRITE_FIELD_NUMBER)
        self._add(entry, encoded, partial(self._deliver, entry, request_id, write))
        return entry

    def send_record(self, record: RequestRecord, edits: Encoded) -> Entry:
        """`edits` is from `as_record_field`, here and in `keep`."""
        whole = Encoded.merged(Encoded.of(record), edits)
        return self.send(record.request_id, whole.inside(WriteRequest(), WriteRequest.RECORDS_FIELD_NUMBER))

    def keep(self, capture: SpooledCapture, edits: Encoded) -> Entry:
        """Spools a capture until `finish` is called."""
        entry, header = Entry(), SpoolEntry(request_id=capture.record.request_id)
        whole = edits.inside(capture, SpooledCapture.RECORD_FIELD_NUMBER)
        self._add(entry, whole.inside(header, SpoolEntry.CAPTURE_FIELD_NUMBER), None)
        return entry

    def finish(self, entry: Entry) -> None:
        """Notes that an entry is no longer needed. Call it once for each."""
        entry.finished = True
        if entry.place:
            self._finished.append(entry.place)
        else:
            self._announce()

    async def wait_for_room(self) -> None:
        while self.full:
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + _WARNING_SECONDS
                log.warning("the queue for telemetry is full; rollouts that would be recorded wait for room")
            await asyncio.sleep(0.05)

    async def until_safe(self, entries: Iterable[Entry]) -> None:
        """Waits until the router's death could not lose these entries."""
        for entry in entries:
            while not entry.safe:
                await self._progress.wait()

    async def until_tried(self, entry: Entry) -> None:
        while not entry.tried:
            await self._progress.wait()

    async def adopt(self) -> LeftCaptures:
        """Resends the writes that stopped or dead routers left in the folder, and returns their captures."""
        found, captures = [] if self.full else await self._on_thread(self.files.adopt), []
        if found:
            log.info("resending %d entries that another router left in %s", len(found), self.files.folder)
        for place, stored in found:
            entry = Entry(tried=True, place=place)
            if stored.HasField("capture"):  # it is copied, since a part of a message keeps its whole block in memory
                captures.append((entry, copy.deepcopy(stored.capture)))
            else:
                write = stored.write
                self._deliver(entry, stored.request_id, Encoded([write], len(write)))
        return captures

    async def close(self, flush_seconds: float) -> None:
        """What the telemetry service has not acknowledged in time stays on the disk, for the next router."""
        while self._writing:
            await self._progress.wait()
        await self._tasks.close()
        await asyncio.to_thread(self._sender.close, flush_seconds)
        await self._tidy()
        if left := self.files.nbytes:
            log.warning("%d bytes stay in %s, and the next router there will send them", left, self.files.folder)
        await self._on_thread(self.files.close)
        self._thread.shutdown()

    def _add(self, entry: Entry, encoded: Encoded, then: Callable[[], None] | None) -> None:
        self._unwritten.append((entry, encoded, then))
        self._unwritten_bytes += encoded.size
        if not self._writing:
            self._writing = True
            self._tasks.start(self._write_all())

    async def _write_all(self) -> None:
        try:
            while self._unwritten:
                await self._write_block()
                self._announce()
        finally:
            self._writing = False
            self._announce()

    async def _write_block(self) -> None:
        block, size = [], 0
        while self._unwritten and size < _BLOCK_BYTES:
            block.append(self._unwritten.popleft())
            size += block[-1][1].size
        places = await self._append([encoded for _, encoded, _ in block])
        self._unwritten_bytes -= size
        for number, (entry, _, then) in enumerate(block):
            entry.tried, entry.place = True, places[number] if places else None
            if entry.finished and entry.place:
                self._finished.append(entry.place)
            if then:
                then()

    async def _append(self, entries: list[Encoded]) -> list[Place] | None:
        try:
            places = await self._on_thread(partial(self.files.append, entries))
        except OSError as failure:
            if not self._failing:
                problem = "cannot write to %s (%s); each recorded rollout's reply waits until telemetry has stored it"
                log.warning(problem, self.files.folder, failure.strerror)
            self._failing = True
            return None
        if self._failing:
            log.info("records are spooled in %s again", self.files.folder)
        self._failing = False
        return places

    def _deliver(self, entry: Entry, request_id: str, write: Encoded) -> None:
        self._sender.send_write(request_id, write, partial(self._loop.call_soon_threadsafe, self.finish, entry))

    async def _keep_tidying(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            await asyncio.shield(self._tidy())

    async def _tidy(self) -> None:
        places, self._finished = self._finished, []
        await self._on_thread(partial(self.files.finish, places))

    def _announce(self) -> None:
        self._progress.set()
        self._progress.clear()

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await self._loop.run_in_executor(self._thread, work)
