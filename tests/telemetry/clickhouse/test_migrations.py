"""To record a schema version that has not shipped yet: ROLLTAP_RECORD_SCHEMA=1 pytest THIS_FILE."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap.client import InvalidRequestError
from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse import remote
from rolltap.telemetry.clickhouse.migrations import migrate
from rolltap.telemetry.clickhouse.remote import open_server
from rolltap.telemetry.tables import schema
from rolltap.telemetry.tables.ddl import KEEP_EMPTY_PARTS, Column, Layout, Table
from tests.telemetry.clickhouse.harness import service
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, values

NEXT = (Column("activations", "added UInt8 DEFAULT 7"), Table("notes", "request_id String", "request_id"))
LATER = (*schema.MIGRATIONS, NEXT)


@pytest.fixture
def database(name):
    return f"db_{name}"


def start(server, database):
    with open_server(server.config(database)):
        pass


def versions(sql):
    return [row[0] for row in sql.query("SELECT version FROM schema_versions FINAL ORDER BY 1").result_rows]


@pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS) + 1))
def test_a_shipped_migration_stays_as_it_is(version):
    statements = [statement for step in schema.MIGRATIONS[version - 1] for statement in step.statements(Layout())]
    frozen, text = Path(__file__).with_name(f"version_{version}.sql"), ";\n\n".join(statements) + ";\n"
    if os.environ.get("ROLLTAP_RECORD_SCHEMA"):
        frozen.write_text(text)
    assert text.split() == frozen.read_text().split(), "add a migration, and leave those that have shipped"


def test_a_migration_that_is_cut_short_goes_on_at_the_next_start(server, database, replica, sql, monkeypatch):
    replica.write(batch("r", values(3, 4)), records=[record("r", 3)])
    shipped = versions(sql)
    with monkeypatch.context() as later:
        later.setattr(schema, "MIGRATIONS", LATER)
        for last in ("ADD COLUMN", "CREATE TABLE", "INSERT INTO"):
            server.refuse = lambda statement, last=last: "Code: 394. cut short" if last in statement else None
            with pytest.raises(Exception, match="cut short"):
                start(server, database)
            assert versions(sql) == shipped
        server.refuse = lambda statement: None
        start(server, database)
        server.refuse = lambda statement: (
            None if statement.lstrip().startswith("SELECT") else "Code: 497. nothing is left to do"
        )
        start(server, database)
    assert versions(sql) == [*shipped, len(LATER)]
    assert sql.query("SELECT added, (SELECT count() FROM notes) FROM activations").result_rows == [(7, 0)]
    assert_same_bits(replica.read("r", HOOK, 0), values(3, 4))
    with pytest.raises(StartupError, match=rf"schema version {len(LATER)}.*upgrade rolltap"):
        start(server, database)
    other_layout = Layout(database, None if server.cluster else "main")
    with pytest.raises(StartupError, match=f"made with{'' if server.cluster else 'out'} --cluster"):
        migrate(sql, other_layout)


def test_version_1_data_works_with_what_version_2_adds(server, database, monkeypatch):
    """tests/releases opens a whole store that the last release wrote. This one is on a server."""
    with monkeypatch.context() as released:
        released.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        released.setattr(remote, "_TABLE_SETTINGS", ())
        start(server, database)
    with closing(server.client(database)) as sql:
        sql.command("INSERT INTO deletions (request_id, deleted_at) VALUES ('deleted', now() - 60)")
        sql.command(
            "INSERT INTO activations (request_id, hook, token_end, shard_count, dtype, shape, payload) "
            f"VALUES ('owner', '{HOOK}', 1, 1, 'float32', [1, 1], unhex('0000803F'))"
        )
        sql.command(
            "INSERT INTO requests (request_id, token_ids, prompt_length, logprobs, series) "
            f"VALUES ('old', [5, 6], 1, [-0.5], [('{HOOK}', [0], 0, 1, [('owner', 0, 1)])])"
        )
        with service(server.config(database)) as upgraded:
            assert versions(sql) == list(range(1, len(schema.MIGRATIONS) + 1))
            tables = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
            lacking = sql.query(f"{tables} AND engine_full NOT LIKE '%{KEEP_EMPTY_PARTS}%'").result_rows
            assert [name.removesuffix("_local") for (name,) in lacking] == ["schema_versions"]
            assert upgraded.sql("SELECT request_id, vector FROM request_vectors").rows == [("old", [1.0])]
            assert upgraded.sql("SELECT logprob FROM tokens WHERE sampled").rows == [(-0.5,)]
            for name, problem in (("old", "another request_time"), ("deleted", "was deleted")):
                with pytest.raises(InvalidRequestError, match=problem):
                    upgraded.write(batch(name, values(1, 1), time=Timestamp(seconds=5)))


def test_rows_with_one_key_are_on_one_shard():
    tables = (schema.VERSIONS, *(step for steps in schema.MIGRATIONS for step in steps if isinstance(step, Table)))
    assert [table.name for table in tables if table.shard_by not in table.order_by.split(", ")] == []


def test_replicas_may_start_at_once(server, database, monkeypatch):
    monkeypatch.setattr(schema, "MIGRATIONS", LATER)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(start, [server] * 4, [database] * 4))
    with closing(server.client(database)) as sql:
        assert versions(sql) == list(range(1, len(LATER) + 1))
        assert sql.query("SELECT added FROM activations").result_rows == []
