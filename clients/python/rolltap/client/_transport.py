"""Calls a service's replicas, from blocking code or from asyncio, and repeats what is safe to repeat."""

import asyncio
import functools
import math
import queue
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import aclosing, contextmanager, suppress
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REQUEST_BYTES, MIB
from rolltap._wire.codec.shared_calls import SHARED_METHODS
from rolltap._wire.credentials import Credentials, open_channel
from rolltap._wire.timeouts import finite
from rolltap.client._replicas import Replicas
from rolltap.client._shared_calls import MAX_SHARED_BYTES, SHARE_RPC, CallFailed, SharedStream

R = TypeVar("R")
Reply = TypeVar("Reply", bound=Message)
# A message, perhaps encoded already, or work that must end before the next message is taken.
Uploaded: TypeAlias = Message | bytes | Future[Any]

# How long a call that is safe to repeat is repeated while its service is unavailable.
RETRY_SECONDS = 10.0
# The reasons that mean one replica is down, so that another may answer. UNAVAILABLE comes from gRPC itself.
_REPLICA_DOWN = ("UNAVAILABLE", "STOPPING")
# After an address has declined a shared stream, its calls go one by one for this long.
_UNSHARED_SECONDS = 300


class Transport(ABC):
    """Calls one service. An `rpc` is a name such as "GenerationService/Generate". Failures are RolltapErrors."""

    _aio = False

    def __init__(self, address: str, credentials: Credentials, retry_seconds: float = 0) -> None:
        self.address = address
        self.credentials = credentials
        self.retry_seconds = retry_seconds
        self._replicas = Replicas(address)
        self._channels: dict[str, Any] = {}
        self._closed = False

    @abstractmethod
    async def call(self, rpc: str, request: Message, reply: type[Reply], timeout: float | None) -> Reply: ...

    @abstractmethod
    def stream(
        self, rpc: str, request: Message, parse: Callable[[Any], R], timeout: float | None
    ) -> AsyncGenerator[R, None]:
        """Makes a call that streams its replies. Closing the generator cancels the call."""

    @abstractmethod
    async def upload(self, rpc: str, requests: Iterator[Uploaded], reply: type[Reply], timeout: float | None) -> Reply:
        """Streams requests to the address that answered last, since an upload cannot be retried on another.

        The calling thread or task reads `requests`. If the call ends first, the rest stay unread.
        """

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    async def retrying(
        self, attempt: Callable[[float | None], Awaitable[R]], timeout: float | None, final: Collection[str] = ()
    ) -> R:
        """Repeats a call that is safe to repeat while its service is unavailable, but not for a reason in `final`.

        `attempt` gets the time left.
        """
        timeout = finite(timeout)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        pause, give_up, untried = 0.05, None, len(self._replicas.addresses) - 1
        while True:
            try:
                return await attempt(None if timeout is None else deadline - time.monotonic())
            except errors.UnavailableError as failure:
                give_up = give_up or min(time.monotonic() + self.retry_seconds, deadline)
                if untried and failure.reason in _REPLICA_DOWN:
                    untried -= 1
                    continue
                delay = max(pause, failure.retry_after or 0) * random.uniform(1, 1.5)
                # If no address has ever answered, the address is more likely wrong than restarting.
                hopeless = failure.reason in ("SLOW_READER", *final) or not self._replicas.last_answered
                if hopeless or time.monotonic() + delay > give_up:
                    raise
            await self.sleep(delay)
            pause = min(2 * pause, 1)

    async def stream_retrying(
        self,
        attempt: Callable[[float | None], AsyncGenerator[R, None]],
        timeout: float | None,
        final: Collection[str] = (),
    ) -> AsyncGenerator[R, None]:
        """Retries as `retrying` does, but only until the first item. A later retry would mix two attempts' answers."""

        async def begin(left: float | None) -> tuple[AsyncGenerator[R, None], R | None]:
            items = attempt(left)
            return items, await anext(items, None)

        rest, first = await self.retrying(begin, timeout, final)
        async with aclosing(rest):
            if first is not None:
                yield first
                async for item in rest:
                    yield item

    async def call_retrying(self, rpc: str, request: Message, reply: type[Reply], timeout: float | None) -> Reply:
        return await self.retrying(lambda left: self.call(rpc, request, reply, left), timeout)

    async def pages(
        self, rpc: str, request: Any, reply: type[Reply], timeout: float | None
    ) -> AsyncGenerator[Reply, None]:
        """Yields each page of a listing. `timeout` applies to each page."""
        while True:
            page: Any = await self.call_retrying(rpc, request, reply, timeout)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _channel(self, address: str) -> Any:
        if address not in self._channels:
            self._channels[address] = open_channel(address, self.credentials.tls, aio=self._aio)
        return self._channels[address]

    def _method(self, address: str, shape: str, rpc: str) -> Any:
        method = getattr(self._channel(address), shape)(_path(rpc))
        return functools.partial(method, metadata=self.credentials.metadata)

    @contextmanager
    def _replica(self, address: str | None = None) -> Iterator[str]:
        """Yields the address to call, notes how the call went, and translates its failure."""
        address = address or self._replicas.pick()
        try:
            yield address
        except (grpc.RpcError, CallFailed) as rpc_error:
            is_shared = isinstance(rpc_error, CallFailed)
            failure = errors.from_status(rpc_error.args[0]) if is_shared else errors.from_rpc(rpc_error, address)
            if failure.reason == "CANCELLED" and not self._closed:  # the call arrived as its server shut down
                failure = errors.UnavailableError(str(failure), grpc.StatusCode.UNAVAILABLE, "UNAVAILABLE")
            if failure.reason in _REPLICA_DOWN:
                self._replicas.failed(address)
            if failure.reason in errors.CODES and failure.reason != "DEADLINE_EXCEEDED":
                self._replicas.last_answered = address
            raise failure from None
        self._replicas.last_answered = address


class BlockingTransport(Transport):
    def __init__(self, address: str, credentials: Credentials, retry_seconds: float = 0) -> None:
        super().__init__(address, credentials, retry_seconds)
        for each in self._replicas.addresses:  # open every channel now, so that threads do not race to open them
            self._channel(each)

    async def call(self, rpc: str, request: Message, reply: type[Reply], timeout: float | None) -> Reply:
        with self._replica() as address:
            return reply.FromString(
                self._method(address, "unary_unary", rpc)(_encode(request), timeout=finite(timeout))
            )

    async def stream(
        self, rpc: str, request: Message, parse: Callable[[Any], R], timeout: float | None
    ) -> AsyncGenerator[R, None]:
        with self._replica() as address:
            call = self._method(address, "unary_stream", rpc)(_encode(request), timeout=finite(timeout))
            try:
                for data in call:
                    self._replicas.last_answered = address
                    yield parse(data)
            finally:
                call.cancel()

    async def upload(self, rpc: str, requests: Iterator[Uploaded], reply: type[Reply], timeout: float | None) -> Reply:
        unsent: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        room = threading.Semaphore(0)  # released each time that gRPC's thread wants a request, and when the call ends

        def take() -> bytes | None:
            room.release()
            return unsent.get()

        with self._replica(self._replicas.last_answered) as address:
            method = self._channel(address).stream_unary(_path(rpc))
            call = method.future(iter(take, None), timeout=finite(timeout), metadata=self.credentials.metadata)
            ended: Future[None] = Future()
            call.add_done_callback(lambda _: room.release())
            call.add_done_callback(lambda _: ended.set_result(None))
            try:
                for request in requests:
                    if isinstance(request, Future):
                        wait([request, ended], return_when=FIRST_COMPLETED)
                    else:
                        room.acquire()
                        unsent.put(_encode(request))
                    if call.done():
                        break
                unsent.put(None)
                return reply.FromString(call.result())
            except grpc.FutureCancelledError:
                raise errors.RolltapError("the client was closed", grpc.StatusCode.CANCELLED, "CANCELLED") from None
            finally:
                call.cancel()
                unsent.put(None)

    async def close(self) -> None:
        self._closed = True
        for channel in self._channels.values():
            channel.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class AsyncTransport(Transport):
    """A transport for asyncio.

    It opens its channels on first use, because a channel belongs to the event loop that made it, and that loop may not
    be running yet.
    """

    _aio = True

    def __init__(self, address: str, credentials: Credentials, retry_seconds: float = 0) -> None:
        super().__init__(address, credentials, retry_seconds)
        self._under_way = 0  # calls that stream their replies. A call that overlaps another goes on a shared stream.
        self._streams: set[SharedStream] = set()
        self._newest_streams: dict[str, SharedStream] = {}  # by address, as is the next
        self._unshared_until: dict[str, float] = {}

    async def call(self, rpc: str, request: Message, reply: type[Reply], timeout: float | None) -> Reply:
        with self._replica() as address:
            return reply.FromString(
                await self._method(address, "unary_unary", rpc)(_encode(request), timeout=finite(timeout))
            )

    async def stream(
        self, rpc: str, request: Message, parse: Callable[[Any], R], timeout: float | None
    ) -> AsyncGenerator[R, None]:
        encoded, timeout = _encode(request), finite(timeout)
        may_share = rpc in SHARED_METHODS and len(encoded) <= MAX_SHARED_BYTES
        self._under_way += 1
        try:
            if may_share and self._under_way == 1:
                await asyncio.sleep(0)  # calls that were started together all share the stream
            with self._replica() as address:
                shares = may_share and self._under_way > 1 and time.monotonic() > self._unshared_until.get(address, 0)
                source = self._shared_replies if shares else self._own_replies
                async with aclosing(source(address, rpc, encoded, timeout)) as replies:
                    async for data in replies:
                        self._replicas.last_answered = address
                        yield parse(data)
        finally:
            self._under_way -= 1

    async def _own_replies(
        self, address: str, rpc: str, request: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes | memoryview, None]:
        call = self._method(address, "unary_stream", rpc)(request, timeout=timeout)
        try:
            async for data in call:
                yield data
        finally:
            call.cancel()

    async def _shared_replies(
        self, address: str, rpc: str, request: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes | memoryview, None]:
        """Makes the call on a shared stream, or on its own if the address declines the stream."""
        try:
            async with aclosing(self._shared_stream(address).call(rpc, request, timeout)) as replies:
                async for data in replies:
                    yield data
        except grpc.aio.AioRpcError as failure:
            if failure.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
            self._unshared_until[address] = time.monotonic() + _UNSHARED_SECONDS
            async with aclosing(self._own_replies(address, rpc, request, timeout)) as replies:
                async for data in replies:
                    yield data

    def _shared_stream(self, address: str) -> SharedStream:
        stream = self._newest_streams.get(address)
        if not (stream and stream.takes_calls):
            rpc = self._method(address, "stream_stream", SHARE_RPC)()
            stream = self._newest_streams[address] = SharedStream(rpc, address, self._streams.discard)
            self._streams.add(stream)
        return stream

    async def upload(self, rpc: str, requests: Iterator[Uploaded], reply: type[Reply], timeout: float | None) -> Reply:
        with self._replica(self._replicas.last_answered) as address:
            call = self._method(address, "stream_unary", rpc)(timeout=finite(timeout))
            ended: asyncio.Future[None] = asyncio.Future()
            call.add_done_callback(lambda _: ended.set_result(None))
            try:
                for request in requests:
                    if isinstance(request, Future):
                        work = asyncio.wrap_future(request)
                        await asyncio.wait([work, ended], return_when=asyncio.FIRST_COMPLETED)
                        work.cancel()  # whoever made the future reads its outcome
                    elif not call.done():
                        with suppress(asyncio.InvalidStateError):  # the call has ended, and awaiting it says why
                            await call.write(_encode(request))
                    if call.done():
                        break
                await call.done_writing()
                return reply.FromString(await call)
            finally:
                call.cancel()

    async def close(self) -> None:
        self._closed = True
        for channel in [*self._channels.values()]:
            await channel.close()
        if self._streams:
            await asyncio.wait([stream.task for stream in self._streams])

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


def _path(rpc: str) -> str:
    return f"/rolltap.v1.{rpc}"


def _encode(request: Message | bytes) -> bytes:
    data = request if isinstance(request, bytes) else request.SerializeToString()
    if len(data) > MAX_REQUEST_BYTES:
        # gRPC would call this RESOURCE_EXHAUSTED, which invites a retry.
        problem = f"the request is {len(data) / MIB:.1f} MiB and the limit is {MAX_REQUEST_BYTES // MIB} MiB: split it"
        raise errors.error("INVALID_FIELD", problem)
    return data
