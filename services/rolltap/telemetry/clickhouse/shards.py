"""Inserts activations straight into their shards' tables.

A Distributed table would have one node parse all the rows, copy them apart, compress them and send them on.
"""

import asyncio
import logging
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import accumulate

from clickhouse_connect.driver.client import Client

from rolltap._wire.errors import RolltapError
from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse import errors, streamed_inserts
from rolltap.telemetry.clickhouse.pool import Pool
from rolltap.telemetry.clickhouse.statements import id_lists, literal
from rolltap.telemetry.tables import activations
from rolltap.telemetry.tables.activations import EncodedRow
from rolltap.telemetry.tables.ddl import SHARD_HASH, Layout

log = logging.getLogger(__name__)

# After a shard's address has failed, its rows go through the Distributed table for this long.
SHUN_SECONDS = 30.0
_WEIGHTS_QUERY = """
SELECT DISTINCT shard_num, shard_weight FROM system.clusters WHERE cluster = {cluster:String} ORDER BY shard_num
"""
_TYPES_QUERY = "SELECT name, type FROM system.columns WHERE database = {database:String} AND table = 'activations'"


class Shards:
    """`connects` has a function for each shard, in the cluster's order, that makes a client of one of its nodes."""

    def __init__(self, client: Client, layout: Layout, connects: Sequence[Callable[[], Client]], threads: int) -> None:
        weights = [weight for _, weight in client.query(_WEIGHTS_QUERY, {"cluster": layout.cluster}).result_rows]
        if len(weights) != len(connects):
            raise StartupError(
                f"the cluster {layout.cluster} has {len(weights)} shards, and --clickhouse-shards names "
                f"{len(connects)}: give one address for each"
            )
        for number, connect in enumerate(connects, 1):
            _check_address(connect, layout, number)
        types = {row[0]: row[1] for row in client.query(_TYPES_QUERY, {"database": layout.database}).result_rows}
        structure = ", ".join(f"{name} {types[name]}" for name in activations.COLUMNS)
        # A node of another shard refuses the rows, which no read would find there. An address may move at any time.
        self._statements = [
            f"INSERT INTO activations_local ({', '.join(activations.COLUMNS)}) "
            f"SELECT * FROM input({literal(structure)}) WHERE throwIf(({_is_in_shard(layout, number)}) = 0) = 0"
            for number in range(1, len(weights) + 1)
        ]
        self._slot_ends = list(accumulate(weights))
        self._pools = [Pool(connect, layout, threads, "telemetry-shard", lazy=True) for connect in connects]
        self._shunned_until = [0.0] * len(weights)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def place(self, client: Client, request_ids: Iterable[str]) -> dict[str, int]:
        """The index of each request's shard. ClickHouse computes the hashes, since its CityHash is an old version."""
        queries = (f"SELECT arrayJoin([{page}]) AS id, {SHARD_HASH}(id)" for page in id_lists(request_ids))
        return {
            request_id: bisect_right(self._slot_ends, value % self._slot_ends[-1])
            for query in queries
            for request_id, value in client.query(query).result_rows
        }

    async def insert(self, rows: Sequence[EncodedRow], places: dict[str, int]) -> list[EncodedRow]:
        """Inserts into all shards at once. Returns the rows that their shard's address did not take."""
        by_shard: dict[int, list[EncodedRow]] = defaultdict(list)
        for row in rows:
            by_shard[places[row.request_id]].append(row)
        stored = await asyncio.gather(*(self._try_insert(shard, own) for shard, own in by_shard.items()))
        return [row for own, is_stored in zip(by_shard.values(), stored, strict=True) if not is_stored for row in own]

    async def _try_insert(self, shard: int, rows: Sequence[EncodedRow]) -> bool:
        if time.monotonic() < self._shunned_until[shard]:
            return False
        statement = self._statements[shard]
        try:
            await self._pools[shard].run(lambda node: streamed_inserts.send(node, statement, activations.pieces(rows)))
        except RolltapError:
            log.warning("the address of shard %d failed; its rows go through --clickhouse for now", shard + 1)
            self._shunned_until[shard] = time.monotonic() + SHUN_SECONDS
            return False
        return True


def _is_in_shard(layout: Layout, number: int) -> str:
    """Selects whether the node that runs it belongs to the shard with this number, counted from 1."""
    own = f"cluster = '{layout.cluster}' AND shard_num = {number} AND is_local"
    return f"SELECT count() > 0 FROM system.clusters WHERE {own}"


def _check_address(connect: Callable[[], Client], layout: Layout, number: int) -> None:
    try:
        with closing(connect()) as client:
            fits = client.command(_is_in_shard(layout, number))
    except errors.FAILURES as failure:  # the node may be down, and its shard's other replicas can take the rows
        log.warning("cannot use address %d of --clickhouse-shards: %s", number, errors.describe(failure))
        return
    if not fits:
        raise StartupError(
            f"address {number} of --clickhouse-shards is not a node of shard {number} of the cluster {layout.cluster}: "
            "list the addresses in the order of shard_num in system.clusters"
        )
