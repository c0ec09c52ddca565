"""Writes a streaming call's replies, so that the memory budget can drop the call while its caller does not read."""

import asyncio
from typing import Any

import grpc

from rolltap._wire.codec.fields import Pieces
from rolltap.serving.process.memory_budget import SMALL_BYTES, Account


class ReplyWriter:
    def __init__(self, context: "grpc.aio.ServicerContext[Any, Any]", unread: Account) -> None:
        """`unread` counts the reply under way. gRPC keeps that until the caller reads or leaves, even after a drop."""
        self._context = context
        self._send = getattr(context, "write_pieces", self._join_and_send)  # a call on a shared stream has that method
        self._unread = unread
        self._writing: asyncio.Task[bool] | None = None

    async def write(self, reply: Pieces, account: Account) -> bool:
        """Returns whether the caller is still there. `account` is the call's."""
        if account.nbytes <= SMALL_BYTES:  # the budget never drops such a call, unless it is marked as stalled
            return await self._write(reply)
        self._writing = asyncio.create_task(self._write(reply))
        with account.waiting_for_caller():
            return await asyncio.shield(self._writing)

    async def finish(self) -> bool:
        """Waits for the write that a drop interrupted. gRPC would lose a status that is sent during a write."""
        return self._writing is None or await self._writing

    async def _write(self, reply: Pieces) -> bool:
        self._unread.charge(2 * reply.size)  # gRPC makes a copy
        try:
            await self._send(reply)
        except Exception:  # gRPC has no public type for "the caller has gone"
            self._context.set_code(grpc.StatusCode.CANCELLED)
            return False
        self._unread.release(self._unread.nbytes)
        return True

    async def _join_and_send(self, reply: Pieces) -> None:
        data = b"".join(reply.pieces)
        reply.pieces.clear()  # they may be views of larger messages, which a stalled caller would keep in memory
        await self._context.write(data)
