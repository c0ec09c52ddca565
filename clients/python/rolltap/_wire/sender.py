"""Delivers rows and records to the telemetry service from a thread of its own, until they are acknowledged."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import grpc
import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire import errors
from rolltap._wire.channels import CHANNEL_OPTIONS, MAX_REQUEST_BYTES, MIB
from rolltap._wire.tensors import Array, to_tensor
from rolltap.v1.telemetry_pb2 import RequestRecord, WriteRequest

log = logging.getLogger(__name__)

CALL_BYTES = 4 * MIB
# Overlapping calls share a commit.
CALLS_IN_FLIGHT = 6
CALL_TIMEOUT = 60.0
FIRST_BACKOFF, MAX_BACKOFF = 0.05, 2.0
# Counted for each item beside its payload, so that empty items fill the queue too.
_ITEM_BYTES = 256


class Shard(NamedTuple):
    """One of several parts of each tensor, which reads join along the axis after the positions."""

    rank: int
    total: int


@dataclass(frozen=True, slots=True)
class Rows:
    """One request's rows from position `start` on. Do not change the arrays once they are handed over."""

    model: str
    request_id: str
    attempt: int
    request_time: Timestamp
    start: int
    # By (hook, layer): pieces [n, ...] to be concatenated, of the same total length for every key.
    tensors: Mapping[tuple[str, int | None], Sequence[Array]]
    recomputed: bool = False
    # time.monotonic() when the oldest row was computed. None means when they are handed over.
    since: float | None = None
    # Attention pieces are [n, heads, keys], for the keys from `key_start` to the piece's own end, so they widen.
    key_start: int = 0
    shard: Shard | None = None


@dataclass(eq=False, slots=True)
class _Receipt:
    """Follows one item until each of its parts is acknowledged or refused."""

    request_id: str
    since: float
    parts_left: int = 1  # an item is one part until it is encoded


class _Part(NamedTuple):
    """An encoded WriteRequest. Protobuf merges joined messages, so a call is its parts end to end."""

    receipt: _Receipt
    data: bytes


class Sender:
    """Safe to call from any thread. It never drops: while `full`, callers should produce no more."""

    def __init__(self, address: str, max_bytes: int = 256 * MIB) -> None:
        self._address = address
        self._max_bytes = max_bytes
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._write: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            "/rolltap.v1.TelemetryService/Write"
        )

        self._settled = threading.Condition()  # guards the next five
        self._unacknowledged = 0  # bytes
        self._receipts: set[_Receipt] = set()
        self._refusal: errors.RolltapError | None = None  # the first since the last flush
        self._outage: errors.RolltapError | None = None
        self._closed = False

        self._items: deque[tuple[Rows | RequestRecord, _Receipt, int]] = deque()
        self._events: queue.SimpleQueue[tuple[list[_Part], grpc.Future[bytes]] | None] = queue.SimpleQueue()

        # The thread's own.
        self._parts: deque[_Part] = deque()
        self._resends: deque[list[_Part]] = deque()
        self._in_flight: set[grpc.Future[bytes]] = set()  # gRPC cancels a call whose future is collected
        self._backoff = FIRST_BACKOFF
        self._resume_at = 0.0

        self._thread = threading.Thread(target=self._run, name="telemetry-sender", daemon=True)
        self._thread.start()

    @property
    def full(self) -> bool:
        return self._unacknowledged >= self._max_bytes

    @property
    def oldest_unacknowledged(self) -> float | None:
        """The least `since` among the items that are not yet wholly acknowledged or refused."""
        with self._settled:
            return min((receipt.since for receipt in self._receipts), default=None)

    def send_rows(self, rows: Rows) -> None:
        self._add(rows, sum(piece.nbytes for pieces in rows.tensors.values() for piece in pieces), rows.since)

    def send_record(self, record: RequestRecord) -> None:
        self._add(record, record.ByteSize())

    def flush(self, timeout: float | None = None) -> None:
        """Waits until all is stored. Raises if time runs out, or if anything was refused since the last flush."""
        with self._settled:
            if not self._settled.wait_for(lambda: not self._unacknowledged, timeout):
                cause = f" ({self._outage})" if self._outage else ""
                raise errors.error(
                    "DEADLINE_EXCEEDED",
                    f"telemetry at {self._address} has not acknowledged {self._unacknowledged} bytes{cause}",
                )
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
            self._events.put(None)
            self._thread.join()
            self._channel.close()

    def _add(self, item: Rows | RequestRecord, size: int, since: float | None = None) -> None:
        size += _ITEM_BYTES
        receipt = _Receipt(item.request_id, time.monotonic() if since is None else since)
        with self._settled:
            if self._closed:
                raise RuntimeError("the telemetry sender is closed")
            self._unacknowledged += size
            self._receipts.add(receipt)
        self._items.append((item, receipt, size))
        self._events.put(None)

    def _release(self, receipt: _Receipt, size: int) -> None:
        """One part of an item needs no more sending."""
        with self._settled:
            receipt.parts_left -= 1
            if not receipt.parts_left:
                self._receipts.remove(receipt)
            self._unacknowledged -= size
            self._settled.notify_all()

    def _run(self) -> None:
        while not self._closed:
            pause = self._resume_at - time.monotonic()
            while pause <= 0 and len(self._in_flight) < CALLS_IN_FLIGHT and (call := self._next_call()):
                future = self._write.future(b"".join(part.data for part in call), timeout=CALL_TIMEOUT)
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
            elif call and len(self._parts[0].data) > room:
                break
            else:
                call.append(self._parts.popleft())
                room -= len(call[-1].data)
        return call

    def _encode(self, item: Rows | RequestRecord, receipt: _Receipt, size: int) -> None:
        try:
            messages = _cut(item) if isinstance(item, Rows) else [WriteRequest(records=[item])]
            parts = [_Part(receipt, message.SerializeToString()) for message in messages]
            if any(len(part.data) > MAX_REQUEST_BYTES for part in parts):
                raise ValueError(f"a record, or one position of a tensor, is over {MAX_REQUEST_BYTES // MIB} MiB")
        except Exception as failure:  # whatever is wrong with one item, the thread must outlive it
            self._refuse(receipt, errors.error("INVALID_FIELD", str(failure)), size)
        else:
            self._parts.extend(parts)
            receipt.parts_left += len(parts)
            self._release(receipt, size - sum(len(part.data) for part in parts))

    def _settle(self, call: list[_Part], future: "grpc.Future[bytes]") -> None:
        self._in_flight.remove(future)
        rpc_error = future.exception()
        failure = errors.from_rpc(rpc_error, self._address) if rpc_error else None
        if failure is None:
            if self._outage and not self._resends:
                log.info("telemetry at %s takes writes again", self._address)
                self._outage, self._backoff = None, FIRST_BACKOFF
            for part in call:
                self._release(part.receipt, len(part.data))
        elif not isinstance(failure, errors.InvalidRequestError):
            if not self._outage:
                log.warning("telemetry is not taking writes; resending until it does: %s", failure)
            self._outage = failure
            self._resends.append(call)
            if (now := time.monotonic()) >= self._resume_at:  # calls that fail together count once
                self._resume_at = now + max(self._backoff, failure.retry_after or 0)
                self._backoff = min(2 * self._backoff, MAX_BACKOFF)
        elif len(call) > 1:
            # A refusal stores nothing of its call. Halving finds the part at fault and delivers the rest.
            self._resends += call[: len(call) // 2], call[len(call) // 2 :]
        else:
            self._refuse(call[0].receipt, failure, len(call[0].data))

    def _refuse(self, receipt: _Receipt, failure: errors.RolltapError, size: int) -> None:
        message = f"telemetry for request {receipt.request_id!r} was refused: {failure}"
        log.error("%s", message)
        with self._settled:
            self._refusal = self._refusal or errors.InvalidRequestError(
                message, failure.code, failure.reason, failure.field
            )
            self._release(receipt, size)


def _cut(rows: Rows) -> Iterator[WriteRequest]:
    """A message for each tensor, and for each range of a tensor that is larger than a call."""
    lengths = {sum(map(len, pieces)) for pieces in rows.tensors.values()}
    if len(lengths) > 1:
        raise ValueError(f"the tensors have different lengths: {sorted(lengths)}")
    if not any(lengths):
        return
    for (hook, layer), pieces in rows.tensors.items():
        array = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, casting="no")
        step = max(1, CALL_BYTES // max(1, array[:1].nbytes))
        for offset in range(0, len(array), step):
            window = array[offset : offset + step]
            message = WriteRequest()
            batch = message.batches.add(model=rows.model)
            batch.segments.add(
                request_id=rows.request_id,
                attempt=rows.attempt,
                request_time=rows.request_time,
                start=rows.start + offset,
                end=rows.start + offset + len(window),
                recomputed=rows.recomputed,
            )
            batch.tensors.add(hook=hook, layer=layer, tensor=to_tensor(window))
            yield message
