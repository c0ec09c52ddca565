"""Sends a reply of any size. A large reply is built on another thread, a piece ahead of its reader."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiohttp import web

from rolltap._wire.channels import MIB
from rolltap.router.fronts.http.lazy_json import Encoder, Parts, expand
from rolltap.serving.process.call_memory import call_account

# One thread builds all large replies in turns. More would only take the GIL from the event loop more often.
_BUILDER = ThreadPoolExecutor(1, "replies")
_PIECE_BYTES = MIB
_JOINED_BYTES = MIB // 4  # copying this much costs about as much as a second write to the socket
# What a reply holds while it waits for its reader: a piece, the socket's copy, and the chunks that it is made from.
_SENDING_BYTES = 6 * MIB


async def send_json(http: web.Request, body: Any) -> web.StreamResponse:
    """`body` may hold the values of lazy_json.py."""
    parts = Encoder().encode(body)
    del body  # what has been encoded need not wait for the reader
    texts = [part for part in parts if isinstance(part, bytes)]
    size = sum(map(len, texts)) if len(texts) == len(parts) else None
    if size is not None and (len(texts) == 1 or size <= _JOINED_BYTES):
        return web.Response(body=b"".join(texts), content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    response.content_length = size
    async with sending(http, response):
        if size is None:
            await write_parts(response, parts)
        elif http.transport and not http.transport.is_closing():
            http.transport.writelines(texts)  # a body with a length needs no framing, and aiohttp would join the texts
    return response


@asynccontextmanager
async def sending(http: web.Request, response: web.StreamResponse) -> AsyncIterator[None]:
    """Sends the headers, and ends the body after the block.

    If the block fails, it is too late for an error status. The connection is cut, so that no caller takes part of a
    body for the whole.
    """
    try:
        with suppress(ConnectionError):  # the caller has gone
            await response.prepare(http)
            yield
            with call_account.get().waiting_for_caller():
                await response.write_eof()
    except BaseException:
        if http.transport:
            http.transport.abort()
        raise


async def write_parts(response: web.StreamResponse, parts: Parts) -> None:
    if len(texts := [part for part in parts if isinstance(part, bytes)]) == len(parts):
        await write(response, b"".join(texts))
        return
    account, pieces = call_account.get(), expand(parts)
    account.charge(_SENDING_BYTES)
    while data := await asyncio.get_running_loop().run_in_executor(_BUILDER, _next_piece, pieces):
        await write(response, data)
    account.release(_SENDING_BYTES)


async def write(response: web.StreamResponse, data: bytes) -> None:
    with call_account.get().waiting_for_caller():
        await response.write(data)


def _next_piece(pieces: Iterator[bytes]) -> bytes:
    taken, size = [], 0
    while size < _PIECE_BYTES and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        size += len(piece)
    return b"".join(taken)
