"""Serves SharedCallService. Each call runs in its method's own handler, with a context that stands in for gRPC's."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeAlias

import grpc

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.codec.fields import Pieces
from rolltap._wire.codec.shared_calls import ACCEPTED_HEADER, MAX_SHARED_CALLS, WINDOW_BYTES, end_field, reply_opening
from rolltap.serving.process.lifecycle import Calls
from rolltap.serving.process.tasks import Tasks
from rolltap.serving.rpc.bursts import paced
from rolltap.serving.rpc.handlers import Context
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.v1.shared_calls_pb2 import CallStart, ShareCallsRequest

# A method's gRPC handler, which takes the serialized request and writes its replies to the context.
Handler: TypeAlias = Callable[[bytes, Any], Awaitable[None]]

# A call's write returns at once while the stream has less than this to send.
_QUEUED_BYTES = MIB
# After starting this many calls, a stream lets other callers' work run.
_STARTS_PER_TURN = 8


class SharedCalls:
    def __init__(self, handlers: Mapping[str, Handler], under_way: Calls) -> None:
        self._handlers = handlers
        self._under_way = under_way

    async def share_calls(self, requests: AsyncIterator[ShareCallsRequest], context: Context) -> AsyncIterator[bytes]:
        if any(key == "traceparent" for key, _ in context.invocation_metadata() or ()):
            raise errors.RolltapError(
                "traced calls cannot share a stream", grpc.StatusCode.UNIMPLEMENTED, "UNIMPLEMENTED"
            )
        await context.send_initial_metadata([(ACCEPTED_HEADER, "1")])
        stream = _Stream(self._handlers, self._under_way, context)
        reader = stream.tasks.start(stream.read(requests))
        try:
            while message := await stream.next_message():
                yield message
        finally:
            reader.cancel()
            stream.cancel_all()


class _Stream:
    def __init__(self, handlers: Mapping[str, Handler], under_way: Calls, context: Context) -> None:
        self.peer, self.metadata = context.peer(), context.invocation_metadata()
        self.tasks = Tasks(self._fail)
        self.queued_bytes = 0
        self._handlers = handlers
        self._under_way = under_way
        self._calls: dict[int, _CallContext] = {}
        self._used_ids: set[int] = set()
        # Each reply or end with its size, and the future of a write that waits until it is sent.
        self._queue: deque[tuple[Sequence[Any], int, asyncio.Future[None] | None]] = deque()
        self._changed = asyncio.Event()
        self._all_read = False
        self._failure: Exception | None = None

    async def read(self, requests: AsyncIterator[ShareCallsRequest]) -> None:
        paced.set(True)
        try:
            async for request in requests:
                check_known(request, request.ByteSize())
                for count, start in enumerate(request.starts, 1):
                    self._start(start)
                    if not count % _STARTS_PER_TURN:
                        await asyncio.sleep(0)
                for call_id in request.cancels:
                    self._cancel(call_id)
                for credit in request.credits:
                    if call := self._calls.get(credit.id):
                        call.credit(credit.read_bytes)
        except errors.RolltapError as failure:
            self._fail(failure)
        self._all_read = True
        self._changed.set()

    def send(self, pieces: Sequence[Any], size: int, sent: asyncio.Future[None] | None = None) -> None:
        self._queue.append((pieces, size, sent))
        self.queued_bytes += size
        self._changed.set()

    def withdraw(self, sent: asyncio.Future[None]) -> None:
        """Drops the queued reply of a write that has ended, because the memory budget no longer counts that reply."""
        self._queue = deque(each for each in self._queue if each[2] is not sent)
        self.queued_bytes = sum(size for _, size, _ in self._queue)

    def cancel_all(self) -> None:
        for call_id in list(self._calls):
            self._cancel(call_id)

    async def next_message(self) -> bytes:
        """Waits for the next ShareCallsResponse. It is empty when the client is done and all calls have ended."""
        while not (self._queue or self._failure or (self._all_read and not self._calls)):
            self._changed.clear()
            # A stop waits for the calls, but not for a stream that a client with a blocked event loop has left open.
            await self._under_way.uncounted(self._changed.wait())
        if self._failure:
            raise self._failure
        message: list[Any] = []
        room = MAX_REPLY_BYTES
        while self._queue and (not message or self._queue[0][1] <= room):
            pieces, size, sent = self._queue.popleft()
            message += pieces
            room -= size
            self.queued_bytes -= size
            if sent and not sent.done():
                sent.set_result(None)
        return b"".join(message)

    def _start(self, start: CallStart) -> None:
        if start.id in self._used_ids or len(self._used_ids) >= MAX_SHARED_CALLS:
            raise errors.invalid("starts", f"a stream may start {MAX_SHARED_CALLS} calls, each with an id of its own")
        if (handler := self._handlers.get(start.method)) is None:
            raise errors.invalid("starts.method", f"must be one of {', '.join(sorted(self._handlers))}")
        timeout = start.timeout_seconds if start.HasField("timeout_seconds") else None
        if timeout is not None and not math.isfinite(timeout):
            raise errors.invalid("starts.timeout_seconds", "must be finite")
        self._used_ids.add(start.id)
        call = self._calls[start.id] = _CallContext(self, start.id, timeout)
        call.task = self.tasks.start(self._run(partial(handler, start.request), call))
        if timeout is not None:
            call.timer = asyncio.get_running_loop().call_later(timeout, self._expire, start.id)

    async def _run(self, handler: Callable[[Any], Awaitable[None]], call: "_CallContext") -> None:
        self._under_way.add_current()
        with suppress(grpc.aio.AbortError):
            await handler(call)
        if self._forget(call.id):
            self.send([end := end_field(call.id, call.status)], len(end))

    def _expire(self, call_id: int) -> None:
        self._cancel(call_id)
        late = errors.to_status(errors.error("DEADLINE_EXCEEDED", "the call's deadline passed"))
        self.send([end := end_field(call_id, late.SerializeToString())], len(end))

    def _cancel(self, call_id: int) -> None:
        """Cancels a call at most once, as gRPC does. A second cancellation would interrupt the call's cleanup."""
        if call := self._forget(call_id):
            call.cancel()

    def _forget(self, call_id: int) -> "_CallContext | None":
        if (call := self._calls.pop(call_id, None)) and call.timer:
            call.timer.cancel()
        return call

    def _fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self._changed.set()


class _CallContext:
    """The methods of grpc.aio.ServicerContext that handlers use."""

    task: asyncio.Task[None]
    timer: asyncio.TimerHandle | None = None

    def __init__(self, stream: _Stream, call_id: int, timeout: float | None) -> None:
        self.id = call_id
        self.status = b""
        self._stream = stream
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._code: grpc.StatusCode | None = None
        self._uncredited = 0
        self._credited: asyncio.Future[None] | None = None
        self._sent: asyncio.Future[None] | None = None
        self._cancelled = False

    def peer(self) -> str:
        return self._stream.peer

    def invocation_metadata(self) -> Any:
        return self._stream.metadata

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def code(self) -> grpc.StatusCode | None:
        return self._code

    def set_code(self, code: grpc.StatusCode) -> None:
        self._code = code

    async def abort(self, code: grpc.StatusCode, details: str, trailers: Sequence[tuple[str, bytes]]) -> NoReturn:
        self._code, self.status = code, dict(trailers)[errors.STATUS_TRAILER]
        raise grpc.aio.AbortError

    def cancel(self) -> None:
        """Cancels the handler, and also its write, which ReplyWriter may run in a task of its own."""
        self._cancelled = True
        self.task.cancel()
        if self._sent:
            self._stream.withdraw(self._sent)
        for waited in filter(None, (self._credited, self._sent)):
            waited.cancel()

    def credit(self, read_bytes: int) -> None:
        self._uncredited = max(self._uncredited - read_bytes, 0)
        if self._credited and not self._credited.done() and self._uncredited < WINDOW_BYTES:
            self._credited.set_result(None)

    async def write_pieces(self, reply: Pieces) -> None:
        if self._uncredited >= WINDOW_BYTES and not self._cancelled:
            reply.pieces[:] = [b"".join(reply.pieces)]  # they may be views, which would keep larger messages in memory
            self._credited = asyncio.get_running_loop().create_future()
            await self._credited
        if self._cancelled:
            raise ConnectionError("the call was cancelled")
        self._uncredited += reply.size
        pieces = [opening := reply_opening(self.id, reply.size), *reply.pieces]
        size = len(opening) + reply.size
        if self._stream.queued_bytes + size > _QUEUED_BYTES:
            self._sent = asyncio.get_running_loop().create_future()
        self._stream.send(pieces, size, self._sent)
        if self._sent:
            await self._sent
            self._sent = None
