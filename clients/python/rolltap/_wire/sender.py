"""Delivers rows and records to the telemetry service from a thread of its own, until they are acknowledged."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeAlias, get_args

import grpc

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REQUEST_BYTES, MIB
from rolltap._wire.codec.writes import Encoded
from rolltap._wire.credentials import ANONYMOUS, Credentials, open_channel
from rolltap._wire.rows import Rows, encode
from rolltap._wire.timeouts import finite
from rolltap.v1.telemetry_pb2 import RequestRecord, Segment, WriteRequest

log = logging.getLogger(__name__)

CALL_BYTES = 4 * MIB
# Calls that overlap share a commit. This many let the service receive one commit's calls while it writes two others.
CALLS_IN_FLIGHT = 56
_LEAST_WINDOW = 4
# What each acknowledged call adds to the window: little after the service was full, and more after it was only away.
_SLOW_GROWTH, _QUICK_GROWTH = 0.125, 1.0
CALL_TIMEOUT = 60.0
_CHECK_TIMEOUT = 2.0
FIRST_BACKOFF, MAX_BACKOFF = 0.05, 2.0
# Each item counts as this many bytes plus its payload, so that empty items fill the queue too.
_ITEM_BYTES = 256

WhenFull: TypeAlias = Literal["block", "drop"]
# A Segment is the note of a dropped range.
_Item: TypeAlias = Rows | RequestRecord | Segment | Encoded


@dataclass(eq=False, slots=True)
class _Receipt:
    """Tracks one item until each of its parts is acknowledged or refused."""

    request_id: str
    since: float
    is_rows: bool
    on_settled: Callable[[], object] | None
    parts_left: int = 1  # an item is one part until it is encoded


class _Part(NamedTuple):
    """An encoded WriteRequest. Protobuf merges concatenated messages, so a call is just its parts joined."""

    receipt: _Receipt
    data: Encoded


class Sender:
    """Queues telemetry and delivers it. Any thread may call it, and sending never blocks.

    Callers should produce no more while `full`. With `when_full="block"`, all items share `max_bytes` and none is
    dropped. With "drop", rows that arrive when `max_bytes` of rows are waiting are replaced by a note of their range.
    Notes and records are never dropped, and have `reserve_bytes` of their own.

    If the sender's thread dies, it calls `on_failure`, and `full`, `wait_for_room` and `flush` raise INTERNAL.
    """

    def __init__(
        self,
        address: str,
        max_bytes: int = 256 * MIB,
        when_full: WhenFull = "block",
        reserve_bytes: int = 64 * MIB,
        *,
        credentials: Credentials = ANONYMOUS,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        if when_full not in get_args(WhenFull):
            raise errors.invalid("when_full", f"must be 'block' or 'drop', not {when_full!r}")
        if min(max_bytes, reserve_bytes) < 1:
            raise errors.invalid("max_bytes" if max_bytes < 1 else "reserve_bytes", "must be at least 1")
        self._address = address
        self._max_bytes = max_bytes
        self._reserve_bytes = reserve_bytes
        self._may_drop = when_full == "drop"
        self._on_failure = on_failure
        self._metadata = credentials.metadata
        self._channel = open_channel(address, credentials.tls)
        self._write: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            "/rolltap.v1.TelemetryService/Write"
        )

        self._settled = threading.Condition()  # guards the attributes down to the next blank line
        self._unacknowledged = 0  # bytes
        self._row_bytes = 0  # the part of `_unacknowledged` that is rows
        self._dropped_ranges = self._dropped_bytes = 0
        self._dropping = False
        # Each attempt's latest note of dropped rows, which can grow until it is encoded.
        self._open_notes: dict[tuple[str, int], Segment] = {}
        self._receipts: set[_Receipt] = set()
        self._refusal: errors.RolltapError | None = None  # the first refusal since the last flush
        self._outage: errors.RolltapError | None = None
        self._closed = False
        self._death: Exception | None = None  # what killed the thread

        self._items: deque[tuple[_Item, _Receipt, int]] = deque()
        self._events: queue.SimpleQueue[tuple[list[_Part], grpc.Future[bytes]] | None] = queue.SimpleQueue()

        # Only the sender's thread uses these attributes.
        self._parts: deque[_Part] = deque()
        self._resends: deque[list[_Part]] = deque()
        self._in_flight: set[grpc.Future[bytes]] = set()  # gRPC cancels a call whose future is collected
        # The most calls in flight. It halves when calls fail and grows as they succeed, so that many senders to one
        # full service do not each resend a whole queue.
        self._window: float = CALLS_IN_FLIGHT
        self._growth = _SLOW_GROWTH
        self._backoff = FIRST_BACKOFF
        self._resume_at = 0.0
        self._last_refused: str | None = None

        self._thread = threading.Thread(target=self._run, name="telemetry-sender", daemon=True)
        self._thread.start()

    @property
    def full(self) -> bool:
        with self._settled:
            self._check_alive()
            if self._may_drop:
                return self._unacknowledged - self._row_bytes >= self._reserve_bytes
            return self._unacknowledged >= self._max_bytes

    @property
    def unacknowledged_bytes(self) -> int:
        return self._unacknowledged

    @property
    def dropped_ranges(self) -> int:
        """How many calls of `send_rows` were dropped."""
        return self._dropped_ranges

    @property
    def dropped_bytes(self) -> int:
        return self._dropped_bytes

    @property
    def oldest_unacknowledged(self) -> float | None:
        """The time.monotonic() of the oldest item that is not yet wholly acknowledged or refused, if any."""
        with self._settled:
            return min((receipt.since for receipt in self._receipts), default=None)

    def check_token(self) -> None:
        """Raises if the service refuses the token. An unreachable service is no error, since it may start later."""
        try:
            self._write(b"", timeout=_CHECK_TIMEOUT, metadata=self._metadata)
        except grpc.RpcError as rpc_error:
            if isinstance(failure := errors.from_rpc(rpc_error, self._address), errors.ACCESS_ERRORS):
                raise failure from None

    def send_rows(self, rows: Rows) -> None:
        size = rows.nbytes
        with self._settled:
            if self._closed:
                raise RuntimeError("the telemetry sender is closed")
            if self._may_drop and self._row_bytes >= self._max_bytes:
                self._drop(rows, size)
            else:
                self._add(rows, rows.request_id, size, rows.since)

    def send_record(self, record: RequestRecord) -> None:
        self._add(record, record.request_id, record.ByteSize())

    def send_write(self, request_id: str, write: Encoded, on_settled: Callable[[], object]) -> None:
        """Sends an encoded WriteRequest. The sender's thread calls `on_settled` when it is acknowledged or refused."""
        self._add(write, request_id, write.size, on_settled=on_settled)

    def wait_for_room(self, timeout: float | None = None) -> None:
        """Waits until the sender is not `full`. Raises if time runs out."""
        self._wait(lambda: not self.full, timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until all is stored. Raises if time runs out, or if anything was refused since the last flush."""
        with self._settled:
            self._wait(lambda: not self._unacknowledged, timeout)
            refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal

    def close(self, timeout: float | None = None) -> None:
        if self._closed:
            return
        try:
            self.flush(timeout)
        except errors.RolltapError as failure:
            log.error("some telemetry was not delivered: %s", failure)
        finally:
            with self._settled:
                self._closed = True
                self._settled.notify_all()
            self._events.put(None)
            self._thread.join()
            self._channel.close()

    def _wait(self, is_done: Callable[[], bool], timeout: float | None) -> None:
        with self._settled:
            self._settled.wait_for(lambda: self._death or is_done() or self._closed, finite(timeout))
            self._check_alive()
            if is_done():
                return
            if self._closed:
                raise RuntimeError("the telemetry sender is closed")
            cause = f" ({self._outage})" if self._outage else ""
            raise errors.error(
                self._outage.code.name if isinstance(self._outage, errors.ACCESS_ERRORS) else "DEADLINE_EXCEEDED",
                f"telemetry at {self._address} has not acknowledged {self._unacknowledged} bytes{cause}",
            )

    def _check_alive(self) -> None:
        if self._death:
            cause = type(self._death).__name__
            raise errors.error("INTERNAL", f"the telemetry sender's thread failed with {cause}") from self._death

    def _drop(self, rows: Rows, size: int) -> None:
        note = rows.segment(0, max(rows.lengths, default=0))
        if note.start == note.end:
            return
        self._dropped_ranges += 1
        self._dropped_bytes += size
        if not self._dropping:
            self._dropping = True
            log.warning("the queue for telemetry at %s is full; dropping rows until there is room", self._address)
        last = self._open_notes.get(key := (note.request_id, note.attempt))
        if last and last.end == note.start:
            last.end = note.end
        else:
            self._open_notes[key] = note
            self._add(note, note.request_id, note.ByteSize(), rows.since)

    def _add(
        self,
        item: _Item,
        request_id: str,
        size: int,
        since: float | None = None,
        on_settled: Callable[[], object] | None = None,
    ) -> None:
        size += _ITEM_BYTES
        receipt = _Receipt(request_id, time.monotonic() if since is None else since, isinstance(item, Rows), on_settled)
        with self._settled:
            if self._closed:
                raise RuntimeError("the telemetry sender is closed")
            self._unacknowledged += size
            self._row_bytes += size if receipt.is_rows else 0
            self._receipts.add(receipt)
        self._items.append((item, receipt, size))
        self._events.put(None)

    def _release(self, receipt: _Receipt, size: int) -> None:
        """Marks one part of an item as done, and frees its `size` bytes in the queue."""
        with self._settled:
            receipt.parts_left -= 1
            if not receipt.parts_left:
                self._receipts.remove(receipt)
                if receipt.on_settled:
                    receipt.on_settled()
            self._unacknowledged -= size
            self._row_bytes -= size if receipt.is_rows else 0
            # Dropping is over only at half the limit, so that a queue that hovers at its limit logs one warning.
            if self._dropping and self._row_bytes <= self._max_bytes // 2:
                self._dropping = False
                log.info("the queue for telemetry has room again; %d ranges were dropped so far", self._dropped_ranges)
            self._settled.notify_all()

    def _run(self) -> None:
        try:
            self._send_until_closed()
        except Exception as failure:
            log.exception("the telemetry sender's thread failed, so nothing more will be stored")
            with self._settled:
                self._death = failure
                self._settled.notify_all()
            if self._on_failure:
                self._on_failure(failure)

    def _send_until_closed(self) -> None:
        while not self._closed:
            pause = self._resume_at - time.monotonic()
            while pause <= 0 and len(self._in_flight) < self._window and (call := self._next_call()):
                data = b"".join(buffer for part in call for buffer in part.data.buffers)
                future = self._write.future(data, timeout=CALL_TIMEOUT, metadata=self._metadata)
                self._in_flight.add(future)
                future.add_done_callback(partial(self._report, call))
            try:
                event = self._events.get(timeout=pause if pause > 0 else None)
            except queue.Empty:
                continue
            if event:
                self._settle(*event)

    def _report(self, call: list[_Part], future: "grpc.Future[bytes]") -> None:
        self._events.put((call, future))

    def _next_call(self) -> list[_Part]:
        if self._resends:
            return self._resends.popleft()
        call: list[_Part] = []
        room = CALL_BYTES
        while self._parts or self._items:
            if not self._parts:
                self._encode(*self._items.popleft())
            elif call and self._parts[0].data.size > room:
                break
            else:
                call.append(self._parts.popleft())
                room -= call[-1].data.size
        return call

    def _encode(self, item: _Item, receipt: _Receipt, size: int) -> None:
        try:
            parts = [_Part(receipt, message) for message in self._messages(item)]
            if any(part.data.size > MAX_REQUEST_BYTES for part in parts):
                raise ValueError(f"a record, or one position of a tensor, is over {MAX_REQUEST_BYTES // MIB} MiB")
        except Exception as failure:  # whatever is wrong with one item, the thread must outlive it
            self._refuse(receipt, errors.error("INVALID_FIELD", str(failure)), size)
        else:
            self._parts.extend(parts)
            receipt.parts_left += len(parts)
            self._release(receipt, size - sum(part.data.size for part in parts))

    def _messages(self, item: _Item) -> Iterable[Encoded]:
        if isinstance(item, Rows):
            return encode(item, CALL_BYTES)
        if isinstance(item, RequestRecord):
            return [Encoded.of(WriteRequest(records=[item]))]
        if isinstance(item, Encoded):
            return [item]
        with self._settled:
            if self._open_notes.get(key := (item.request_id, item.attempt)) is item:
                del self._open_notes[key]
        return [Encoded.of(WriteRequest(drops=[item]))]

    def _settle(self, call: list[_Part], future: "grpc.Future[bytes]") -> None:
        self._in_flight.remove(future)
        rpc_error = future.exception()
        failure = errors.from_rpc(rpc_error, self._address) if rpc_error else None
        if failure is None:
            if self._outage and not self._resends:
                log.info("telemetry at %s takes writes again", self._address)
                self._outage, self._backoff = None, FIRST_BACKOFF
            self._window = min(self._window + self._growth, CALLS_IN_FLIGHT)
            for part in call:
                self._release(part.receipt, part.data.size)
        elif not isinstance(failure, errors.InvalidRequestError):
            if isinstance(failure, errors.ACCESS_ERRORS):
                if not isinstance(self._outage, errors.ACCESS_ERRORS):
                    log.error("telemetry at %s refuses the token; keeping and resending: %s", self._address, failure)
            elif not self._outage:
                log.warning("telemetry is not taking writes; resending until it does: %s", failure)
            self._outage = failure
            self._growth = _QUICK_GROWTH if failure.reason in ("UNAVAILABLE", "STOPPING") else _SLOW_GROWTH
            # After INTERNAL the call is split, so that one part that the service fails on cannot block the others.
            self._resends += _halves(call) if failure.reason == "INTERNAL" else [call]
            if (now := time.monotonic()) >= self._resume_at:  # calls that fail together count once
                self._resume_at = now + max(self._backoff, failure.retry_after or 0)
                self._backoff = min(2 * self._backoff, MAX_BACKOFF)
                self._window = max(self._window / 2, min(_LEAST_WINDOW, CALLS_IN_FLIGHT))
        elif len(call) > 1:
            # A refusal stores nothing of its call. Halving finds the part at fault and delivers the rest.
            self._resends += _halves(call)
        else:
            self._refuse(call[0].receipt, failure, call[0].data.size)

    def _refuse(self, receipt: _Receipt, failure: errors.RolltapError, size: int) -> None:
        message = f"telemetry for request {receipt.request_id!r} was refused: {failure}"
        if receipt.request_id != self._last_refused:  # a request's parts are often refused together
            self._last_refused = receipt.request_id
            log.error("%s", message, extra={"request_id": receipt.request_id})
        with self._settled:
            self._refusal = self._refusal or errors.InvalidRequestError(
                message, failure.code, failure.reason, failure.field
            )
            self._release(receipt, size)


def _halves(call: list[_Part]) -> list[list[_Part]]:
    return [half for half in (call[: len(call) // 2], call[len(call) // 2 :]) if half]
