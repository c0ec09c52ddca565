"""Turns plain async methods into gRPC handlers. Every RPC passes through here."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from inspect import get_annotations, isawaitable
from typing import Any, NoReturn, TypeAlias, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from rolltap._wire import errors
from rolltap._wire.codec.fields import Pieces
from rolltap.serving.process.call_memory import metered
from rolltap.serving.process.callers import caller
from rolltap.serving.process.memory_budget import UNLIMITED_MB, Account, MemoryBudget
from rolltap.serving.rpc.bursts import Bursts
from rolltap.serving.rpc.reply_writer import ReplyWriter
from rolltap.serving.rpc.size_limits import check_fields
from rolltap.serving.rpc.unknown_fields import check_known

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
M = TypeVar("M", bound=Message)


# A request is in memory as bytes, as a message, and as what its method makes of it.
_REQUEST_COPIES = 3


def method_handlers(
    service: ServiceDescriptor, implementation: object, budget: MemoryBudget | None = None
) -> "dict[str, grpc.RpcMethodHandler[Any, Any]]":
    """Serves the RPC `GetThing` with `implementation.get_thing(request, context)`.

    A reply is a message, or bytes that are already encoded. A method that streams is an async generator, or returns
    one, and may also yield Pieces. A method refuses a call by raising RolltapError. Any other exception is logged and
    sent as INTERNAL.

    A single request has been checked for unknown fields. A stream of requests has not, so that the method can refuse
    one item and go on. If `request` is annotated as bytes, or `requests` as an AsyncIterator of them, the method gets
    the raw bytes and calls `parse_request`.

    With a `budget`, each call's request and unread reply count against it, and the method can add to `call_account`.
    """
    budget, bursts = budget or MemoryBudget(UNLIMITED_MB), Bursts()
    return {
        method.name: _handler(
            method, getattr(implementation, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()), budget, bursts
        )
        for method in service.methods
    }


def parse_request(request_class: type[M], data: bytes, lighten: Callable[[bytes], bytes] = bytes) -> M:
    """Parses a request, and refuses it if it is malformed or has too many or unknown fields.

    `lighten` may first take fields out of the bytes. It raises ValueError if they are malformed.
    """
    with _decoding(request_class, data):
        request = request_class.FromString(data := lighten(data))
    check_known(request, len(data))
    return request


@contextmanager
def _decoding(request_class: type[Message], data: bytes) -> Iterator[None]:
    try:
        check_fields(data, request_class.DESCRIPTOR)
        yield
    except (DecodeError, ValueError):
        raise errors.error("INVALID_FIELD", f"the request is not a valid {request_class.DESCRIPTOR.name}") from None


def _handler(
    method: MethodDescriptor, run: Callable[..., Any], budget: MemoryBudget, bursts: Bursts
) -> "grpc.RpcMethodHandler[Any, Any]":
    request_class = GetMessageClass(method.input_type)
    annotations = get_annotations(run)
    takes_bytes = annotations.get("request") is bytes or annotations.get("requests") == AsyncIterator[bytes]

    def parse_item(data: bytes) -> Message:
        with _decoding(request_class, data):
            return request_class.FromString(data)

    async def accept(received: Any, context: Context, account: Account) -> Any:
        caller.set(context.peer())
        if method.client_streaming:
            return (data if takes_bytes else parse_item(data) async for data in received)
        await account.reserve(_REQUEST_COPIES * len(received), arrived=len(received))
        await bursts.let_in(caller.get())
        return received if takes_bytes else parse_request(request_class, received)

    async def answer(received: Any, context: Context) -> bytes:
        try:
            async with metered(budget) as account:
                return _encoded(await run(await accept(received, context, account), context))
        except Exception as failure:
            await _abort(method, context, failure)

    async def stream(received: Any, context: Context) -> None:
        # This calls `context.write` and does not yield, so that a cancelled call closes the method's generator at once.
        with budget.account() as unread:
            writer = ReplyWriter(context, unread)
            try:
                async with metered(budget) as account:
                    replies = run(await accept(received, context, account), context)
                    async with aclosing(await replies if isawaitable(replies) else replies) as replies:
                        async for reply in replies:
                            if not await writer.write(_in_pieces(reply), account):
                                return
            except Exception as failure:
                if await writer.finish():
                    await _abort(method, context, failure)

    shape = "_".join("stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming))
    make: Callable[..., grpc.RpcMethodHandler[Any, Any]] = getattr(grpc, f"{shape}_rpc_method_handler")
    return make(stream if method.server_streaming else answer)


def _encoded(reply: Message | bytes) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


def _in_pieces(reply: Message | bytes | Pieces) -> Pieces:
    return reply if isinstance(reply, Pieces) else Pieces([data := _encoded(reply)], len(data))


async def _abort(method: MethodDescriptor, context: Context, failure: Exception) -> NoReturn:
    if not isinstance(failure, errors.RolltapError):
        log.error("%s failed", method.name, exc_info=failure)
        failure = errors.error("INTERNAL", f"{method.name} failed with {type(failure).__name__}; see the service's log")
    await abort(context, failure)


async def abort(context: Context, failure: errors.RolltapError) -> NoReturn:
    status = errors.to_status(failure)
    await context.abort(failure.code, status.message, ((errors.STATUS_TRAILER, status.SerializeToString()),))
