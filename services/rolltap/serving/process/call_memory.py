"""Gives each call an account in the memory budget, which any code that runs for the call can find."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from contextvars import ContextVar

from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import RolltapError
from rolltap.serving.process.memory_budget import UNLIMITED_MB, Account, MemoryBudget

_UNMETERED = MemoryBudget(UNLIMITED_MB).account()
_UNMETERED.close()

call_account: ContextVar[Account] = ContextVar("call_account", default=_UNMETERED)


@asynccontextmanager
async def metered(budget: MemoryBudget) -> AsyncIterator[Account]:
    """Runs one call. If the budget drops the call, the block is cancelled, and raises the budget's error."""
    dropped: list[RolltapError] = []

    def drop(failure: RolltapError) -> None:
        dropped.append(failure)
        cancellation.reschedule(0)

    try:
        async with asyncio.timeout(None) as cancellation:
            with budget.account(drop) as account:
                call_account.set(account)
                yield account
    except TimeoutError:
        if not dropped:
            raise
        raise dropped[0] from None


def kept(chunk: Chunk, *, copy: bool = True) -> Chunk:
    """Counts a chunk that the call keeps until `release` or its end. A copy frees the worker's whole message."""
    call_account.get().charge(chunk.nbytes // chunk.sharers)
    return chunk.copy() if copy else chunk


def release(chunks: Iterable[Chunk]) -> None:
    call_account.get().release(sum(chunk.nbytes // chunk.sharers for chunk in chunks))
