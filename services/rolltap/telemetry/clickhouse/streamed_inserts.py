"""Sends rows to a server in pieces. Joining a commit's rows first would copy them into newly mapped memory."""

from collections.abc import Generator, Sequence

from clickhouse_connect.driver.client import Client

from rolltap._wire.channels import MIB
from rolltap.telemetry.tables.rowbinary import Pieces


def insert(client: Client, table: str, columns: Sequence[str], pieces: Pieces) -> None:
    send(client, f"INSERT INTO {table} ({', '.join(columns)})", pieces)


def send(client: Client, statement: str, pieces: Pieces) -> None:
    """Runs an INSERT that lacks only its FORMAT clause."""
    # The statement is part of the body, so a body that was used up could never pass for an insert of no rows.
    body = [f"{statement} FORMAT RowBinary\n".encode(), *pieces]
    client.raw_insert("", None, _chunks(body), transport_settings={"Content-Length": str(sum(map(len, body)))})


def _chunks(pieces: Pieces) -> Generator[bytes, None, None]:
    start = size = 0
    for end, piece in enumerate(pieces, 1):
        size += len(piece)
        if size >= MIB or end == len(pieces):
            yield b"".join(pieces[start:end])
            start, size = end, 0
