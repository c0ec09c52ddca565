"""Fetches the values of a plan's pieces, a page at a time."""

from collections.abc import AsyncIterator, Iterator, Sequence

import numpy as np
from zlib_ng.zlib_ng import crc32

from rolltap._wire.channels import MIB
from rolltap._wire.tensors import Array
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.read.row_selection import Piece, Plan, corrupt, missing
from rolltap.telemetry.tables import attention
from rolltap.telemetry.tables.stored_rows import DTYPES_BY_NAME, Row

# Pages are small because a query holds the GIL while it returns, and its row keys must fit in an HTTP parameter.
PAGE_BYTES = 4 * MIB
PAGE_ROWS = 1000
# A read of several pages starts with a short one, so little is fetched for a caller that never reads.
_FIRST_PAGE_BYTES = MIB // 2


def working_bytes(plan: Plan) -> int:
    """The most bytes of values that are held at once while the plan is read."""
    largest = max(map(_nbytes, (*_pages(plan.pieces), *_pages(plan.overlaps))), default=0)
    if any(piece.rows[0].attention for piece in plan.pieces):
        return 2 * largest + PAGE_BYTES
    # Joining shards and comparing overlaps both copy.
    return 2 * largest if plan.overlaps or any(len(piece.rows) > 1 for piece in plan.pieces) else largest


async def check_overlaps(store: Store, plan: Plan) -> None:
    async for piece, copies in _load(store, plan.overlaps, plan.start):
        if len({(copy.dtype, copy.shape, copy.tobytes()) for copy in copies}) > 1:
            raise corrupt(piece.series, piece.start, piece.end, "were written twice, with different values")


async def blocks(store: Store, plan: Plan) -> AsyncIterator[Array]:
    """Yields the window's positions in order, with their shards joined."""
    async for piece, shards in _load(store, plan.pieces if plan.start < plan.end else [], plan.start):
        first = piece.rows[0]
        joined = np.concatenate(shards, first.shard_axis) if len(shards) > 1 else shards[0]
        if first.attention:
            for block in attention.widen(joined, first.attention, plan.end - plan.start, PAGE_BYTES):
                yield block
        else:
            yield joined


async def _load(store: Store, pieces: Sequence[Piece], first_key: int) -> AsyncIterator[tuple[Piece, list[Array]]]:
    """Yields each piece with an array from each of its rows, cut to the piece's positions.

    Attention arrays are also cut to the keys [first_key, piece.end).
    """
    for page in _pages(pieces):
        keys = sorted({row.key for piece in page for row in piece.rows})
        payloads = await store.payloads(page[0].series, keys, _nbytes(page))
        for piece in page:
            yield piece, [_values(piece, row, payloads.get(row.key), first_key) for row in piece.rows]
        del payloads  # or it would stay while the next page is fetched


def _nbytes(page: Sequence[Piece]) -> int:
    return sum(row.nbytes for piece in page for row in piece.rows)


def _pages(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    page: list[Piece] = []
    size, rows = (PAGE_BYTES - _FIRST_PAGE_BYTES if _nbytes(pieces) > PAGE_BYTES else 0), 0
    for piece in pieces:
        if page and (size >= PAGE_BYTES or rows >= PAGE_ROWS or piece.series != page[0].series):
            yield page
            page, size, rows = [], 0, 0
        page.append(piece)
        size += sum(row.nbytes for row in piece.rows)
        rows += len(piece.rows)
    if page:
        yield page


def _values(piece: Piece, row: Row, payload: bytes | None, first_key: int) -> Array:
    if payload is None:
        raise missing(piece.series, row.key.start, row.key.end, "they were deleted during the read")
    if len(payload) != row.nbytes or crc32(payload) != row.checksum:
        raise corrupt(piece.series, row.key.start, row.key.end, "do not match their checksum")
    stored = np.frombuffer(payload, DTYPES_BY_NAME[row.dtype]).reshape(row.shape)
    values = stored[piece.start - row.key.start : piece.end - row.key.start]
    if row.attention:
        return attention.causal(values[:, :, first_key - row.key_start : piece.end - row.key_start], row.attention)
    return values
