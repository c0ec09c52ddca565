"""Runs users' SQL within its limits, on threads and connections that nothing else uses."""

import asyncio
import os
import re
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any, BinaryIO, cast

from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import OperationalError, StreamFailureError

from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap._wire.values import from_value
from rolltap.telemetry.clickhouse import errors
from rolltap.telemetry.config import QueryLimits
from rolltap.telemetry.sql import guard, results
from rolltap.telemetry.sql.allowed_functions import Functions
from rolltap.telemetry.sql.parameters import MAX_TEXT_BYTES, bound
from rolltap.v1.query_pb2 import QueryRequest, QueryResponse, QueryRow

MAX_QUERY_BYTES = 128 * 1024
MAX_PARAMETER_BYTES = MIB

# The rows that ClickHouse processes at a time. A stored row may be a MiB, and several times that when decoded. The rows
# of _SUMMARIES are small and many, and ClickHouse reads fewer at a time where their texts are long.
_BLOCK_ROWS, _SUMMARY_BLOCK_ROWS = 32, 8192
_SUMMARIES = {"rollouts", "rollout_rows", "score_log"}

# The limit that each code reports: TIMEOUT_EXCEEDED, TOO_SLOW, MEMORY_LIMIT_EXCEEDED and TOO_MANY_ROWS_OR_BYTES.
_LIMITS = {159: "seconds", 160: "seconds", 241: "memory_mb", 396: "result_mb"}
# Codes that are not the query's fault: logins, the network, replicas, the disk and a busy server.
_OUTAGES = {32, 192, 193, 194, 202, 209, 210, 242, 243, 279, 286, 289, 497, 516, 999}


class Queries:
    def __init__(self, connect: Callable[[], Client], database: str, limits: QueryLimits, embedded: bool) -> None:
        self._connect, self._database, self._limits = connect, database, limits
        self._threads = ThreadPoolExecutor(limits.at_once, "telemetry-query")
        self._running = 0
        self._functions: Functions | None = None
        self._idle: dict[Hashable, Client] = {}
        self._usual, self._on_summaries = {"max_block_size": _BLOCK_ROWS}, {"max_block_size": _SUMMARY_BLOCK_ROWS}
        if embedded:  # it shares its cores with commits
            half = (os.cpu_count() or 1) // 2
            self._usual["max_threads"], self._on_summaries["max_threads"] = max(1, half), max(2, half)
        self._settings: dict[str, Any] = {
            "max_execution_time": limits.seconds,
            "max_memory_usage": limits.memory_mb * MIB,
            "max_bytes_before_external_group_by": limits.memory_mb * MIB // 4,
            # A server's profile may say "break", which cuts a result silently.
            **{f"{kind}_overflow_mode": "throw" for kind in ("result", "timeout", "read", "sort", "set", "join")},
            # Large parameters are written into the text, and a cluster's shards get them spelled out again.
            "max_query_size": 2 * MAX_TEXT_BYTES,
            "precise_float_parsing": 1,
            "distributed_product_mode": "global",
            # The views expect an outer join to give empty arrays, not NULL, for a request without a record.
            "join_use_nulls": 0,
            # A server then sends an error in place of the result, never in the middle of it.
            "wait_end_of_query": 1,
            # DESCRIBE would otherwise spread a tuple's type over several lines.
            "print_pretty_type_names": 0,
            # This comes last, because it forbids any further change of settings.
            "readonly": 1,
        }

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while self._idle:
            self._idle.popitem()[1].close()

    async def replies(self, request: QueryRequest) -> list[bytes]:
        """Runs the query, and returns its encoded QueryResponses."""
        _check(request)
        if self._running >= self._limits.at_once:
            message = f"the queries under way have reached --max-queries ({self._limits.at_once})"
            raise error("OVERLOADED", message, retry_after=1.0)
        self._running += 1
        work = asyncio.get_running_loop().run_in_executor(self._threads, self._run, request)
        try:
            return await asyncio.shield(work)
        finally:
            # A query whose caller has left keeps running, and counts toward --max-queries until it ends.
            if work.done():
                self._release(work)
            else:
                work.add_done_callback(self._release)

    def _release(self, work: "asyncio.Future[list[bytes]]") -> None:
        self._running -= 1
        if not work.cancelled():
            work.exception()  # marks the exception as retrieved, so that asyncio does not log it

    def _run(self, request: QueryRequest) -> list[bytes]:
        parameters = {name: from_value(value) for name, value in request.parameters.items()}
        try:
            # The guard has a connection without the result's limits, which would count the lines of the parse. A
            # read-only connection cannot change its limits later.
            with self._reader(**self._usual) as client:
                self._functions = self._functions or Functions(client)
                text, parameters = bound(client, guard.spelled(client, request.query), parameters)
                tables = guard.check(client, self._functions, text, parameters)
                deadline = time.monotonic() + self._limits.seconds
                columns = errors.outlasting_races(lambda: results.describe(client, text, parameters))
            tuning = self._on_summaries if tables and tables <= _SUMMARIES else self._usual
            rows, size = self._limits.result_rows, self._limits.result_mb * MIB

            def fetch() -> list[QueryResponse]:
                reader = results.ResultReader(columns, request.binary, size)
                with cast("BinaryIO", client.raw_stream(text, parameters, fmt="Native")) as stream:
                    return self._in_replies(reader.rows(stream), deadline)

            with self._reader(max_result_rows=rows, max_result_bytes=size, **tuning) as client:
                replies = [QueryResponse(columns=columns), *errors.outlasting_races(fetch)]
            return [reply.SerializeToString() for reply in replies]
        except results.TooLargeError:
            raise self._over("result_mb") from None
        except errors.FAILURES as failure:
            raise self._explain(failure) from None

    @contextmanager
    def _reader(self, **settings: int) -> Iterator[Client]:
        """Lends a read-only connection with these settings. One that saw no failure is kept for this thread.

        Opening a connection takes several times as long as a small query.
        """
        key = threading.get_ident(), *settings.items()
        with ExitStack() as on_failure:
            idle = self._idle.pop(key, None)
            client = on_failure.enter_context(closing(idle or self._connect()))
            if idle is None:
                client.database = self._database
                for name, value in (settings | self._settings).items():
                    client.set_client_setting(name, value)
            yield client
            on_failure.pop_all()
        self._idle[key] = client

    def _in_replies(self, rows: Iterator[QueryRow], deadline: float) -> list[QueryResponse]:
        replies, size = [QueryResponse()], 0
        for count, row in enumerate(rows, 1):
            if count > self._limits.result_rows:
                raise self._over("result_rows")
            if time.monotonic() > deadline:
                raise self._over("seconds")
            framed = row.ByteSize() + 5
            if size and size + framed > MAX_REPLY_BYTES:
                replies.append(QueryResponse())
                size = 0
            replies[-1].rows.append(row)
            size += framed
        return replies

    def _explain(self, failure: Exception) -> RolltapError:
        code, message = errors.code(failure), errors.describe(failure)
        if code in _LIMITS:
            return self._over("result_rows" if "max rows" in message else _LIMITS[code])
        # The embedded engine streams its result, and reports the query's own errors as a StreamFailureError.
        unreachable = isinstance(failure, OperationalError) and not isinstance(failure, StreamFailureError)
        if code is None or code in _OUTAGES or unreachable:
            return error("STORE_UNAVAILABLE", f"ClickHouse failed: {message}", retry_after=1.0)
        cause = str(failure).rpartition("DB::Exception: ")[2]
        return invalid("query", " ".join(re.split(r" \((?:version|for url) ", cause)[0].split()))

    def _over(self, limit: str) -> RolltapError:
        flag = f"--max-query-{limit.replace('_', '-')}"
        return error("QUERY_LIMIT", f"the query went over {flag} ({getattr(self._limits, limit):.15g})", limit=flag)


def _check(request: QueryRequest) -> None:
    if not request.query.strip():
        raise invalid("query", "is empty")
    if (size := len(request.query.encode())) > MAX_QUERY_BYTES:
        raise invalid("query", f"has {size} bytes; the most is {MAX_QUERY_BYTES}")
    if (rest := request.ByteSize() - size) > MAX_PARAMETER_BYTES:
        raise invalid("parameters", f"have {rest} bytes; the most is {MAX_PARAMETER_BYTES}")
