"""Turns plain async methods into gRPC handlers. Every RPC passes through here."""

import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from inspect import isawaitable
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from rolltap._wire import errors
from rolltap.serving.census import check_fields
from rolltap.serving.strict import check_known

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


def service_handler(service: ServiceDescriptor, implementation: object) -> grpc.GenericRpcHandler:
    """Serves the RPC `GetThing` with `implementation.get_thing(request, context)`.

    A reply is a message, or bytes that are already encoded. A method that streams is an async generator, or returns
    one. Any method fails by raising RolltapError.
    A single request has been checked for unknown fields. A stream of requests has not, so that the method can
    refuse one item and go on.
    """
    handlers = {
        method.name: _handler(method, getattr(implementation, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()))
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _handler(method: MethodDescriptor, run: Callable[..., Any]) -> "grpc.RpcMethodHandler[Any, Any]":
    request_class = GetMessageClass(method.input_type)

    def parse(data: bytes) -> Message:
        try:
            check_fields(data, method.input_type)
            return request_class.FromString(data)
        except (DecodeError, ValueError):
            raise errors.error("INVALID_FIELD", f"the request is not a valid {method.input_type.name}") from None

    def accept(received: Any) -> Message | AsyncIterator[Message]:
        if method.client_streaming:
            return (parse(data) async for data in received)
        request = parse(received)
        check_known(request, len(received))
        return request

    async def answer(received: Any, context: Context) -> bytes:
        try:
            return _encoded(await run(accept(received), context))
        except Exception as failure:
            await _abort(method, context, failure)

    async def stream(received: Any, context: Context) -> None:
        # Writing from a coroutine, where a generator would yield, makes a cancelled call unwind the method at once.
        try:
            replies = run(accept(received), context)
            async with aclosing(await replies if isawaitable(replies) else replies) as replies:
                async for reply in replies:
                    try:
                        await context.write(_encoded(reply))
                    except Exception:  # gRPC has no public type for "the caller has gone"
                        context.set_code(grpc.StatusCode.CANCELLED)
                        return
        except Exception as failure:
            await _abort(method, context, failure)

    shape = "_".join("stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming))
    make: Callable[..., grpc.RpcMethodHandler[Any, Any]] = getattr(grpc, f"{shape}_rpc_method_handler")
    return make(stream if method.server_streaming else answer)


def _encoded(reply: Message | bytes) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


async def _abort(method: MethodDescriptor, context: Context, failure: Exception) -> NoReturn:
    if not isinstance(failure, errors.RolltapError):
        log.error("%s failed", method.name, exc_info=failure)
        failure = errors.error("INTERNAL", f"{method.name} failed with {type(failure).__name__}; see the service's log")
    await abort(context, failure)


async def abort(context: Context, failure: errors.RolltapError) -> NoReturn:
    status = errors.to_status(failure)
    await context.abort(failure.code, status.message, ((errors.STATUS_TRAILER, status.SerializeToString()),))
