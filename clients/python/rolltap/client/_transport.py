"""One implementation for blocking and asyncio callers.

Client code is written once, as coroutines over a `Transport`. The blocking transport never suspends, so its
coroutines can be run to their end without an event loop or a thread, and Ctrl-C works as in any blocking call.
"""

import asyncio
import functools
import math
import random
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import grpc
from google.protobuf.message import Message

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REQUEST_BYTES, MIB
from rolltap._wire.credentials import Credentials, open_channel

P = ParamSpec("P")
R = TypeVar("R")
Reply = TypeVar("Reply", bound=Message)


class Transport(ABC):
    """Calls one server. An `rpc` is a name such as "GenerationService/Generate". Failures are RolltapErrors."""

    _channel: Any

    def __init__(self, address: str, credentials: Credentials, retry_seconds: float = 0) -> None:
        if "://" in address and ":///" not in address:  # gRPC's own schemes, such as dns:///, pass
            raise errors.invalid("address", f"give HOST:PORT without a scheme, not {address!r}")
        self.address = address
        self.credentials = credentials
        self._retry_seconds = retry_seconds

    @abstractmethod
    async def call(self, rpc: str, request: Message, reply: type[Reply], timeout: float | None) -> Reply: ...

    @abstractmethod
    def stream(
        self, rpc: str, request: Message, reply: type[Reply], timeout: float | None
    ) -> AsyncGenerator[Reply, None]:
        """Closing the generator cancels the call."""

    @abstractmethod
    async def upload(
        self, rpc: str, requests: Iterator[Message], reply: type[Reply], timeout: float | None
    ) -> Reply: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    async def retrying(self, attempt: Callable[[float | None], Awaitable[R]], timeout: float | None) -> R:
        """Repeats a call that is safe to repeat while its service is unavailable. `attempt` gets the time left."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        pause, give_up = 0.05, None
        while True:
            try:
                return await attempt(None if timeout is None else deadline - time.monotonic())
            except errors.UnavailableError as failure:
                give_up = give_up or min(time.monotonic() + self._retry_seconds, deadline)
                wait = max(pause, failure.retry_after or 0) * random.uniform(1, 1.5)
                if failure.reason == "SLOW_READER" or time.monotonic() + wait > give_up:
                    raise
            await self.sleep(wait)
            pause = min(2 * pause, 1)

    async def call_retrying(self, rpc: str, request: Message, reply: type[Reply], timeout: float | None) -> Reply:
        return await self.retrying(lambda left: self.call(rpc, request, reply, left), timeout)

    async def pages(
        self, rpc: str, request: Any, reply: type[Reply], timeout: float | None
    ) -> AsyncGenerator[Reply, None]:
        """`timeout` is for each page."""
        while True:
            page: Any = await self.call_retrying(rpc, request, reply, timeout)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _method(self, shape: str, rpc: str) -> Any:
        return functools.partial(getattr(self._channel, shape)(_path(rpc)), metadata=self.credentials.metadata)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, self.address) from None


class BlockingTransport(Transport):
    def __init__(self, address: str, credentials: Credentials, retry_seconds: float = 0) -> None:
        super().__init__(address, credentials, retry_seconds)
        self._channel = open_channel(address, credentials.tls)

    async def call(self, rpc: str, request: Message, reply: type[Reply], timeout: float | None) -> Reply:
        with self._translating():
            return reply.FromString(self._method("unary_unary", rpc)(_encode(request), timeout=timeout))

    async def stream(
        self, rpc: str, request: Message, reply: type[Reply], timeout: float | None
    ) -> AsyncGenerator[Reply, None]:
        call = self._method("unary_stream", rpc)(_encode(request), timeout=timeout)
        try:
            with self._translating():
                for data in call:
                    yield reply.FromString(data)
        finally:
            call.cancel()

    async def upload(self, rpc: str, requests: Iterator[Message], reply: type[Reply], timeout: float | None) -> Reply:
        with self._translating():
            return reply.FromString(self._method("stream_unary", rpc)(map(_encode, requests), timeout=timeout))

    async def close(self) -> None:
        self._channel.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class AsyncTransport(Transport):
    @functools.cached_property
    def _channel(self) -> Any:
        # A channel belongs to the event loop that it was made in, and a client may be made before its loop.
        return open_channel(self.address, self.credentials.tls, aio=True)

    async def call(self, rpc: str, request: Message, reply: type[Reply], timeout: float | None) -> Reply:
        with self._translating():
            return reply.FromString(await self._method("unary_unary", rpc)(_encode(request), timeout=timeout))

    async def stream(
        self, rpc: str, request: Message, reply: type[Reply], timeout: float | None
    ) -> AsyncGenerator[Reply, None]:
        call = self._method("unary_stream", rpc)(_encode(request), timeout=timeout)
        try:
            with self._translating():
                async for data in call:
                    yield reply.FromString(data)
        finally:
            call.cancel()

    async def upload(self, rpc: str, requests: Iterator[Message], reply: type[Reply], timeout: float | None) -> Reply:
        with self._translating():
            return reply.FromString(await self._method("stream_unary", rpc)(map(_encode, requests), timeout=timeout))

    async def close(self) -> None:
        if "_channel" in vars(self):
            await self._channel.close()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


def finish(coroutine: Coroutine[Any, Any, R]) -> R:
    """Runs a coroutine that awaits nothing but a `BlockingTransport`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(R, end.value)
    raise RuntimeError("a blocking call tried to suspend")


def iterate(items: AsyncGenerator[R, None]) -> Generator[R, None, None]:
    """`finish` for a generator."""
    try:
        while True:
            yield finish(anext(items))
    except StopAsyncIteration:
        pass
    finally:
        finish(items.aclose())


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> Callable[Concatenate[Any, P], R]:
    """Makes an async method into one for a class that keeps its async twin in `_twin`."""

    @functools.wraps(method)
    def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return finish(method(self._twin, *args, **kwargs))

    return run


def blocking_stream(
    method: Callable[Concatenate[Any, P], AsyncGenerator[R, None]],
) -> Callable[Concatenate[Any, P], Generator[R, None, None]]:
    """`blocking` for a generator."""

    @functools.wraps(method)
    def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Generator[R, None, None]:
        return iterate(method(self._twin, *args, **kwargs))

    return run


def _path(rpc: str) -> str:
    return f"/rolltap.v1.{rpc}"


def _encode(request: Message) -> bytes:
    data = request.SerializeToString()
    if len(data) > MAX_REQUEST_BYTES:
        # gRPC would call this RESOURCE_EXHAUSTED, which invites a retry.
        problem = f"the request is {len(data) / MIB:.1f} MiB and the limit is {MAX_REQUEST_BYTES // MIB} MiB: split it"
        raise errors.error("INVALID_FIELD", problem)
    return data
