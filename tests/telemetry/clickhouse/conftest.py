"""The service on a server. Each test starts with empty tables."""

from contextlib import closing

import pytest

from rolltap.telemetry.clickhouse.remote import open_server
from tests.telemetry.clickhouse.harness import service


@pytest.fixture
def server(session_front, database):
    """Takes `database`, so that the faults end before the database is emptied."""
    before = session_front.down, session_front.refuse, session_front.password
    yield session_front
    session_front.down, session_front.refuse, session_front.password = before


@pytest.fixture
def database(session_front):
    """Tests share one database, because a cluster takes seconds to create its tables."""
    yield "reused"
    query = "SELECT name FROM system.tables WHERE database = 'reused' AND engine LIKE '%MergeTree'"
    with closing(session_front.client("default")) as client:
        for (table,) in client.query(query).result_rows:
            if not table.startswith("schema_versions"):
                client.command(f"TRUNCATE TABLE reused.{table} {session_front.on_cluster}", settings={"alter_sync": 2})


@pytest.fixture
def replica(server, database):
    with service(server.config(database)) as running:
        yield running


@pytest.fixture
def sql(server, database, replica):
    with closing(server.client(database)) as client:
        yield client


@pytest.fixture
def store(server, database):
    with open_server(server.config(database)) as opened:
        yield opened
