"""The statements of writes and reads, and which threads run them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

from clickhouse_connect.driver.client import Client

from rolltap._wire.channels import MIB
from rolltap.telemetry.clickhouse import errors, streamed_inserts
from rolltap.telemetry.clickhouse.headroom import DiskFullError
from rolltap.telemetry.clickhouse.migrations import migrate
from rolltap.telemetry.clickhouse.pool import Pool
from rolltap.telemetry.clickhouse.shards import Shards
from rolltap.telemetry.clickhouse.statements import id_lists
from rolltap.telemetry.tables import activations, rowbinary
from rolltap.telemetry.tables.activations import EncodedRow
from rolltap.telemetry.tables.ddl import Layout
from rolltap.telemetry.tables.rowbinary import Pieces
from rolltap.telemetry.tables.stored_rows import Row, RowKey, SeriesKey
from rolltap.v1.telemetry_pb2 import RequestRecord

Insert = Callable[[Client, str, Sequence[str], Pieces], None]
Check = Callable[[], AbstractContextManager[None]]

READ_THREADS = 4
# Payloads of over _BULK_BYTES are fetched on threads of their own, so that a small read does not queue behind them.
BULK_THREADS, _BULK_BYTES = 4, MIB // 4
# There is one write thread instead where inserts must take turns.
WRITE_THREADS = 2
# One for the sweep, and one for calls of Delete.
DELETE_THREADS = 2

SETTINGS = {
    # The service groups commits itself, and needs the rows on disk when an insert returns.
    "async_insert": 0,
    # ClickHouse's log of recent inserts can outlive the rows in a crash, and would then swallow their resend.
    "insert_deduplicate": 0,
    # Replacing rows within an insert would copy every payload again. FINAL and merges do it anyway.
    "optimize_on_insert": 0,
    # One commit holds the dates of many calls, and exceeding a limit on partitions would fail them all.
    "max_partitions_per_insert_block": 0,
}

_OF_SERIES = """
FROM activations FINAL WHERE request_id = {request_id:String} AND hook = {hook:String} AND layer = {layer:Int32}
"""
ROWS_QUERY = f"""
SELECT token_start, token_end, attempt, shard_rank,
       shard_count, shard_axis, toUnixTimestamp64Nano(request_time), dtype, shape, checksum, recomputed,
       attention, key_start, weight_version, update_id, update_order
{_OF_SERIES} AND token_start < {{end:Int64}} AND token_end > {{start:Int64}}
LIMIT {{limit:UInt64}}
"""
PAYLOADS_QUERY = f"""
SELECT token_start, token_end, attempt, shard_rank, payload
{_OF_SERIES} AND token_start BETWEEN {{first:Int64}} AND {{last:Int64}}
AND (token_start, token_end, attempt, shard_rank) IN {{keys:Array(Tuple(Int64, Int64, UInt32, UInt32))}}
"""
DROPS_QUERY = """
SELECT request_id, token_start, token_end, attempt FROM drops FINAL WHERE request_id IN {request_ids:Array(String)}
ORDER BY token_start LIMIT {limit:UInt64}
"""
HEADER_QUERY = "SELECT header FROM requests FINAL WHERE request_id = {request_id:String}"
DELETED_QUERY = "SELECT attempt_ends FROM deletions FINAL WHERE request_id = {request_id:String}"
RECORD_QUERY = """
SELECT header, token_ids, logprobs, logit_bias, details FROM requests FINAL WHERE request_id = {request_id:String}
"""
SCORES_QUERY = "SELECT request_id, scores FROM rollouts WHERE request_id IN {request_ids:Array(String)}"


class Store:
    """Runs statements on ClickHouse, with separate threads for writes, reads and deletions.

    `connect` makes a client with `SETTINGS`, for the embedded engine or for a server. `check` wraps each statement that
    writes, and raises if the statement's data may not have reached the disk.

    `cores` is how many cores run the statements, if they are few. More reads at once would only slow each of them.

    `in_turns` says that a table takes one insert at a time. `shard_connects` are as `connect`, for each shard.
    """

    def __init__(
        self,
        connect: Callable[[], Client],
        layout: Layout,
        insert: Insert = streamed_inserts.insert,
        check: Check = nullcontext,
        cores: int = READ_THREADS + BULK_THREADS,
        *,
        in_turns: bool = False,
        shard_connects: Sequence[Callable[[], Client]] = (),
    ) -> None:
        self.connect = connect
        self.layout = layout
        self.shard_count = len(shard_connects) or 1  # of the shards that activations are written straight to
        self.refused_for_space = False  # whether an insert has found the disk full since the last sweep
        self._insert = insert
        self._check = check
        with closing(connect()) as client:
            migrate(client, layout)
            writers = 1 if in_turns else WRITE_THREADS
            self._shards = Shards(client, layout, shard_connects, writers) if shard_connects else None
            # Reads have threads of their own, so that they never delay a commit.
            self._writers = Pool(connect, layout, writers, "telemetry-write")
            self._readers = Pool(connect, layout, min(READ_THREADS, max(cores, 2)), "telemetry-read")
            self._bulk_readers = Pool(connect, layout, min(BULK_THREADS, max(cores // 2, 1)), "telemetry-bulk-read")
            self._deleters = Pool(connect, layout, DELETE_THREADS, "telemetry-delete")
            # Scores have their own threads too, except where all inserts must take turns.
            self._scorers = self._writers if in_turns else Pool(connect, layout, 2, "telemetry-score")

    def close(self) -> None:
        self._scorers.close()
        self._deleters.close()
        self._bulk_readers.close()
        self._readers.close()
        self._writers.close()
        if self._shards:
            self._shards.close()

    async def insert(self, table: str, columns: Sequence[str], pieces: Pieces) -> None:
        def insert(client: Client) -> None:
            try:
                with self._check():
                    self._insert(client, table, columns, pieces)
            except DiskFullError:
                self.refused_for_space = True
                raise

        if any(pieces):
            await self._writers.run(insert)

    async def insert_activations(self, rows: Sequence[EncodedRow]) -> None:
        if rows and (shards := self._shards):
            request_ids = {row.request_id for row in rows}
            rows = await shards.insert(rows, await self._writers.run(lambda client: shards.place(client, request_ids)))
        await self.insert("activations", activations.COLUMNS, activations.pieces(rows))

    async def insert_selected(self, statement: str) -> None:
        """Runs an INSERT ... SELECT on the threads for scores."""

        def insert(client: Client) -> None:
            with self._check():
                client.command(statement)

        await self._scorers.run(insert)

    async def score_query(self, query: str) -> Sequence[Sequence[Any]]:
        return await self._scorers.run(lambda client: client.query(query).result_rows)

    async def scores(self, request_ids: Sequence[str]) -> dict[str, dict[str, float]]:
        """The current scores of each of these requests that has a record."""
        return {row[0]: row[1] for row in await self.query(SCORES_QUERY, {"request_ids": list(request_ids)})}

    async def recorded(self, request_ids: Iterable[str]) -> set[str]:
        """Those of the requests that have a record."""
        queries = [f"SELECT request_id FROM requests WHERE request_id IN ({page})" for page in id_lists(request_ids)]
        return {request_id for query in queries for (request_id,) in await self.query(query, {})}

    async def header(self, request_id: str) -> RequestRecord | None:
        """The record without its tensors' data."""
        data = await self._record_row(HEADER_QUERY, request_id)
        return RequestRecord.FromString(rowbinary.split(data, [1])[0]) if data else None

    async def record(self, request_id: str) -> list[bytes] | None:
        """The bytes of the record's header, token ids, logprobs, long `logit_bias` and details."""
        data = await self._record_row(RECORD_QUERY, request_id)
        return rowbinary.split(data, [1, 4, 4, 1, 1]) if data else None

    async def rows(self, series: SeriesKey, start: int, end: int, limit: int) -> list[Row]:
        """Returns the metadata of up to `limit` stored rows that overlap [start, end)."""
        parameters = {**series._asdict(), "start": start, "end": end, "limit": limit}

        def query(client: Client) -> list[Row]:
            return [Row(RowKey(*row[:4]), *row[4:]) for row in client.query(ROWS_QUERY, parameters).result_rows]

        return await self._readers.run(query)

    async def payloads(self, series: SeriesKey, keys: Sequence[RowKey], nbytes: int) -> dict[RowKey, bytes]:
        parameters = {**series._asdict(), "first": min(keys).start, "last": max(keys).start, "keys": list(keys)}

        def query(client: Client) -> dict[RowKey, bytes]:
            result = client.query(PAYLOADS_QUERY, parameters, column_formats={"payload": "bytes"})
            return {RowKey(*row[:4]): row[4] for row in result.result_rows}

        return await (self._bulk_readers if nbytes > _BULK_BYTES else self._readers).run(query)

    async def drops(self, request_ids: Sequence[str], limit: int) -> list[tuple[str, int, int, int]]:
        """The request id, start, end and attempt of the first `limit` dropped ranges, by start."""
        parameters = {"request_ids": list(request_ids), "limit": limit}
        result = await self._readers.run(lambda client: client.query(DROPS_QUERY, parameters).result_rows)
        return [(request_id, start, end, attempt) for request_id, start, end, attempt in result]

    async def deleted(self, request_id: str) -> list[int] | None:
        """The `attempt_ends` of a deleted request, for as long as it may have rows. None for any other request."""
        parameters = {"request_id": request_id}
        found = await self._readers.run(lambda client: client.query(DELETED_QUERY, parameters).result_rows)
        return list(found[0][0]) if found else None

    async def attempt_ends(self, request_id: str) -> list[int]:
        """A request's `attempt_ends`, from its record or else from the note of its deletion.

        Other requests may share a deleted request's rows. The note is written before the record is removed.
        """
        record = await self.header(request_id)
        return list(record.attempt_ends) if record is not None else await self.deleted(request_id) or []

    async def query(self, query: str, parameters: dict[str, Any], raw: Sequence[str] = ()) -> Sequence[Sequence[Any]]:
        """Runs a query on the read threads. The columns named in `raw` come as bytes, and other strings as text."""
        formats: dict[str, Any] = dict.fromkeys(raw, "bytes")
        return await self._readers.run(
            lambda client: client.query(query, parameters, column_formats=formats).result_rows
        )

    async def look(self, query: str, raw: Sequence[str] = ()) -> Sequence[Sequence[Any]]:
        """Like `query`, but on the write threads, because a commit must not wait behind reads."""
        formats: dict[str, Any] = dict.fromkeys(raw, "bytes")
        return await self._writers.run(lambda client: client.query(query, column_formats=formats).result_rows)

    async def select(self, query: str) -> Sequence[Sequence[Any]]:
        """Runs a query on the deletion threads, as `command` does for statements, because either may take long."""
        return await self._deleters.run(lambda client: client.query(query).result_rows)

    async def command(self, statement: str, **settings: int) -> None:
        def command(client: Client) -> None:
            with self._check():
                client.command(statement, settings=settings)

        await self._deleters.run(command)

    async def finishes(self, mutation: str, seconds: int) -> bool:
        """Like `command`, but returns False if the wait for the mutation times out. The server goes on with it."""

        def command(client: Client) -> bool:
            try:
                with self._check():
                    client.command(mutation, settings={"max_execution_time": seconds})
            except errors.FAILURES as failure:
                if errors.timed_out(failure):
                    return False
                raise
            return True

        return await self._deleters.run(command)

    async def _record_row(self, query: str, request_id: str) -> bytes:
        parameters = {"request_id": request_id}
        return await self._readers.run(lambda client: client.raw_query(query, parameters, fmt="RowBinary"))
