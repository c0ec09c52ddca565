"""To record a schema version that has not shipped yet: ROLLTAP_RECORD_SCHEMA=1 pytest THIS_FILE."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap.client import InvalidRequestError
from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse.migrations import migrate
from rolltap.telemetry.clickhouse.remote import CLUSTER_SETTINGS
from rolltap.telemetry.tables import schema
from rolltap.telemetry.tables.ddl import Column, Layout, Table, View
from tests.telemetry.clickhouse.harness import service
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, values

NEXT = (Column("activations", "added UInt8 DEFAULT 7"), Table("notes", "request_id String", "request_id"))
LATER = (*schema.MIGRATIONS, NEXT)
CLUSTER = Layout(cluster="main")


def start(server, database, cluster=None):
    with closing(server.client("default")) as client:
        migrate(client, Layout(database, cluster))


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
    with pytest.raises(StartupError, match="made without --cluster"):
        start(server, database, "main")


def test_version_1_data_works_with_what_version_2_adds(server, database):
    """tests/releases opens a whole store that the last release wrote. This one is on a server."""
    with closing(server.client("default")) as client:
        client.command(f"CREATE DATABASE {database}")
    with closing(server.client(database)) as sql:
        shipped = Path(__file__).with_name("version_1.sql").read_text().replace("`rolltap`", database)
        for statement in (*schema.VERSIONS.statements(Layout(database)), *shipped.split(";\n")[:-1]):
            sql.command(statement)
        sql.command("INSERT INTO schema_versions (version) VALUES (1)")
        sql.command("INSERT INTO deletions (request_id, deleted_at) VALUES ('deleted', now() - 60)")
        sql.command(
            "INSERT INTO activations (request_id, hook, token_end, shard_count, dtype, shape, payload) "
            f"VALUES ('owner', '{HOOK}', 1, 1, 'float32', [1, 1], unhex('0000803F'))"
        )
        sql.command(
            "INSERT INTO requests (request_id, token_ids, prompt_length, logprobs, series) "
            f"VALUES ('old', [5, 6], 1, [-0.5], [('{HOOK}', [0], 0, 1, [('owner', 0, 1)])])"
        )
        with service(server.url(database)) as upgraded:
            assert versions(sql) == list(range(1, len(schema.MIGRATIONS) + 1))
            assert upgraded.sql("SELECT request_id, vector FROM request_vectors").rows == [("old", [1.0])]
            assert upgraded.sql("SELECT logprob FROM tokens WHERE sampled").rows == [(-0.5,)]
            for name, problem in (("old", "another request_time"), ("deleted", "was deleted")):
                with pytest.raises(InvalidRequestError, match=problem):
                    upgraded.write(batch(name, values(1, 1), time=Timestamp(seconds=5)))


def test_replicas_may_start_at_once(server, database, monkeypatch):
    monkeypatch.setattr(schema, "MIGRATIONS", LATER)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(start, [server] * 4, [database] * 4))
    with closing(server.client(database)) as sql:
        assert versions(sql) == list(range(1, len(LATER) + 1))
        assert sql.query("SELECT added FROM activations").result_rows == []


def test_the_engine_parses_a_clusters_statements_and_knows_its_settings(sql):
    def parsed(step):
        query = "SELECT formatQuerySingleLine({statement:String})"
        return [sql.query(query, {"statement": each}).first_row[0] for each in step.statements(CLUSTER)]

    assert parsed(NEXT[0]) == [
        f"ALTER TABLE rolltap.{table} ON CLUSTER main (ADD COLUMN IF NOT EXISTS `added` UInt8 DEFAULT 7)"
        for table in ("activations_local", "activations")
    ]
    for table in (schema.VERSIONS, *(step for steps in LATER for step in steps if isinstance(step, Table))):
        local, spanning = parsed(table)
        assert f"rolltap.{table.name}_local ON CLUSTER main" in local
        assert f"ReplicatedReplacingMergeTree('/clickhouse/tables/main/{{shard}}/rolltap/{table.name}'" in local
        assert spanning.endswith(f"'{table.name}_local', cityHash64({table.shard_by}))")
        assert table.shard_by in table.order_by.split(", ")
    for view in (step for step in schema.MIGRATIONS[1] if isinstance(step, View)):
        statements = parsed(view)
        assert all("ON CLUSTER main" in statement for statement in statements)
        assert ("_local" in statements[0]) != view.across_requests
    query = "SELECT name FROM system.settings WHERE name IN {names:Array(String)} AND changed AND NOT is_obsolete"
    known = sql.query(query, {"names": list(CLUSTER_SETTINGS)}, settings=CLUSTER_SETTINGS).result_rows
    assert {name for (name,) in known} == set(CLUSTER_SETTINGS)
