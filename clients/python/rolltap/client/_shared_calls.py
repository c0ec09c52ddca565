"""Sends an asyncio client's overlapping calls on one stream. See shared_calls.proto."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any

import grpc

from rolltap._wire import errors
from rolltap._wire.codec.shared_calls import ACCEPTED_HEADER, WINDOW_BYTES, read_response
from rolltap.v1.shared_calls_pb2 import ShareCallsRequest

SHARE_RPC = "SharedCallService/ShareCalls"
MAX_SHARED_BYTES = 256 * 1024  # a larger request gets a gRPC call of its own

# A stream takes new calls for only this long, and only this many. gRPC chooses a replica for each stream, so the calls
# still spread over replicas, and leave one that is stopping. A stream's requests are at most 32 MiB together.
_OPEN_SECONDS, _CALLS = 0.25, 128


class CallFailed(Exception):
    """The server ended a call with an error. The argument is its serialized google.rpc.Status."""


class _Call:
    __slots__ = ("ended", "failure", "replies", "waiter")

    def __init__(self) -> None:
        self.replies: deque[bytes | memoryview] = deque()
        self.ended = False
        self.failure: Exception | None = None
        self.waiter: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)

    def end(self, failure: Exception | None) -> None:
        if not self.ended:
            self.ended, self.failure = True, failure
            self.wake()


class SharedStream:
    def __init__(self, rpc: Any, address: str, on_close: Callable[["SharedStream"], None]) -> None:
        """`rpc` is a new ShareCalls call, whose messages are bytes."""
        self._is_open = True
        self._open_until = time.monotonic() + _OPEN_SECONDS
        self._rpc = rpc
        self._address = address
        self._calls: dict[int, _Call] = {}
        self._last_id = 0
        self._unsent = ShareCallsRequest()
        self._has_news = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_OPEN_SECONDS, self._take_no_more)
        self.task = self._loop.create_task(self._run())
        self.task.add_done_callback(lambda _: on_close(self))

    @property
    def takes_calls(self) -> bool:
        """It reads the clock, because the timer is late if the event loop was blocked, as during a training step."""
        return self._is_open and time.monotonic() < self._open_until

    async def call(
        self, method: str, request: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes | memoryview, None]:
        """Yields a call's replies. Raises CallFailed, the stream's grpc.RpcError, or a RolltapError."""
        call_id = self._last_id = self._last_id + 1
        call = self._calls[call_id] = _Call()
        if call_id >= _CALLS:
            self._take_no_more()
        self._unsent.starts.add(id=call_id, method=method, request=request, timeout_seconds=timeout)
        self._has_news.set()
        timer = None if timeout is None else self._loop.call_later(timeout, self._expire, call_id)
        uncredited = 0
        try:
            while True:
                while call.replies:
                    uncredited += len(reply := call.replies.popleft())
                    if uncredited >= WINDOW_BYTES // 2 and not call.ended:
                        self._unsent.credits.add(id=call_id, read_bytes=uncredited)
                        self._has_news.set()
                        uncredited = 0
                    yield reply
                if call.failure:
                    raise call.failure
                if call.ended:
                    return
                call.waiter = self._loop.create_future()
                await call.waiter
        finally:
            if timer:
                timer.cancel()
            self._cancel(call_id)

    def _expire(self, call_id: int) -> None:
        if call := self._calls.get(call_id):
            call.end(errors.error("DEADLINE_EXCEEDED", f"{self._address}: DEADLINE_EXCEEDED: Deadline Exceeded"))
            self._cancel(call_id)

    def _cancel(self, call_id: int) -> None:
        if self._calls.pop(call_id, None):
            self._unsent.cancels.append(call_id)
            self._has_news.set()

    def _take_no_more(self) -> None:
        self._is_open = False
        self._timer.cancel()
        self._has_news.set()

    async def _run(self) -> None:
        writer = self._loop.create_task(self._write())
        failure: Exception = errors.RolltapError("the client was closed", grpc.StatusCode.CANCELLED, "CANCELLED")
        try:
            async for data in self._rpc:
                self._deliver(data)
            problem = f"{self._address} ended a stream before its calls"
            failure = errors.UnavailableError(problem, grpc.StatusCode.UNAVAILABLE, "UNAVAILABLE")
        except grpc.aio.AioRpcError as fault:
            lost = fault.code() == grpc.StatusCode.INTERNAL and not fault.trailing_metadata()  # see `_write`
            empty = grpc.aio.Metadata()
            failure = (
                grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, empty, empty, fault.details()) if lost else fault
            )
        except Exception as fault:
            failure = fault
        finally:
            self._take_no_more()
            writer.cancel()
            self._rpc.cancel()
            calls, self._calls = self._calls, {}
            for call in calls.values():
                call.end(failure)

    async def _write(self) -> None:
        # Each of these errors means that the stream has ended, and `_run` reads its status.
        with suppress(grpc.RpcError, grpc.aio.InternalError, asyncio.InvalidStateError):
            # gRPC can replace a stream's status with INTERNAL if a write fails, so a refused stream gets no write.
            if not (await self._rpc.initial_metadata()).get(ACCEPTED_HEADER):
                return
            while self._is_open or self._calls or self._has_news.is_set():
                await self._has_news.wait()
                self._has_news.clear()
                request, self._unsent = self._unsent.SerializeToString(), ShareCallsRequest()
                if request:
                    await self._rpc.write(request)
            await self._rpc.done_writing()

    def _deliver(self, data: bytes) -> None:
        replies, ends = read_response(data)
        for call_id, reply in replies:
            if call := self._calls.get(call_id):
                # A view keeps the whole message in memory, so a small reply is copied out of it.
                call.replies.append(reply if 4 * len(reply) > len(data) else reply.tobytes())
                call.wake()
        for end in ends:
            if call := self._calls.pop(end.id, None):
                call.end(CallFailed(end.status) if end.status else None)
        if not (self._calls or self._is_open):
            self._has_news.set()
