"""Inserts for the embedded engine, which ignores a failed write(2): it cuts the file short and reports success."""

from collections.abc import Sequence

from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

_PARTS = "FROM system.parts WHERE database = currentDatabase() AND table = {table:String}"
_LAST_BLOCK_QUERY = f"SELECT max(max_block_number) {_PARTS}"
_NEW_PARTS_QUERY = f"SELECT name {_PARTS} AND active AND min_block_number > {{last:Int64}}"


def checked_insert(client: Client, table: str, columns: Sequence[str], data: bytes) -> None:
    """Reads the new parts back, and drops those that are damaged. Nothing else may insert into `table` meanwhile."""
    last = client.query(_LAST_BLOCK_QUERY, {"table": table}).result_rows[0][0]
    client.raw_insert(table, columns, data, fmt="RowBinary")
    parts = client.query(_NEW_PARTS_QUERY, {"table": table, "last": last}).result_rows
    if damaged := [name for (name,) in parts if not _is_whole(client, table, name)]:
        for name in damaged:
            client.command(f"ALTER TABLE {table} DROP PART '{name}'")
        raise OSError(f"what was written to {table} does not read back; is the disk full?")


def _is_whole(client: Client, table: str, part: str) -> bool:
    statement = f"CHECK TABLE {table} PART '{part}' SETTINGS check_query_single_value_result = 1"
    try:
        return client.raw_query(statement).strip() == b"1"
    except ClickHouseError as failure:
        if "NO_SUCH_DATA_PART" not in str(failure):
            raise
        return True  # a merge has read it, and replaced it
