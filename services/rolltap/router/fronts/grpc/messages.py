"""Reads requests and encodes replies, for all the gRPC services."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.chunks import Chunk, in_messages
from rolltap._wire.codec.fields import Pieces
from rolltap._wire.errors import invalid
from rolltap.router.fronts.idempotency import idempotency_key
from rolltap.router.generation.generator import Batches
from rolltap.router.grammar.constraint import from_message
from rolltap.router.request import Request
from rolltap.router.shared_arrays import take_arrays
from rolltap.router.weight_pin import WeightPin, pin_for
from rolltap.serving.rpc.handlers import Context
from rolltap.v1.chat_pb2 import ChatRequest
from rolltap.v1.generation_pb2 import GenerateRequest, ScoreRequest

# The protobuf field number of `chunks`, which is the same in every response that has it.
_CHUNKS = 1

DEFAULT_PAGE, MAX_PAGE = 100, 1000


async def read_request(message: GenerateRequest | ChatRequest, context: Context) -> Request:
    return Request(
        n=message.n if message.HasField("n") else 1,
        sampling=message.sampling,
        outputs=message.outputs,
        capture=message.capture if message.HasField("capture") else None,
        stream=message.stream,
        engine_options=message.engine_options,
        cache_salt=message.cache_salt,
        labels=message.labels,
        edits=message.edits,
        arrays=await take_arrays(message.outputs.readouts, message.edits),
        constraint=from_message(message.constraint),
        weight_pin=read_pin(message),
        deadline=deadline(context),
        idempotency_key=idempotency_key(message.idempotency_key),
    )


def read_pin(message: GenerateRequest | ChatRequest | ScoreRequest) -> WeightPin | None:
    return pin_for(message.weight_version if message.HasField("weight_version") else None)


def deadline(context: Context) -> float | None:
    remaining = context.time_remaining()
    return None if remaining is None else time.monotonic() + remaining


async def responses(
    batches: Batches, encode: Callable[[int, Chunk], list[Any]], *, measured: bool = False
) -> AsyncGenerator[Pieces, None]:
    """Encodes batches of chunks as serialized responses that each fit the size limit.

    Set `measured` if the batches come unchanged from an outbox. An outbox puts several chunks in a batch only if they
    fit one message, so such a batch is not measured again.
    """
    async with aclosing(batches):
        async for batch in batches:
            for chunks in [batch] if measured and len(batch) > 1 else in_messages(batch, MAX_REPLY_BYTES):
                pieces: list[Any] = []
                for chunk in chunks:
                    pieces += encode(_CHUNKS, chunk)
                yield Pieces(pieces, sum(map(len, pieces)))


def page_size(size: int) -> int:
    if size > MAX_PAGE:
        raise invalid("page_size", f"may be at most {MAX_PAGE}, not {size}")
    return size or DEFAULT_PAGE
