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
from rolltap.telemetry.write import sweeps
from tests.support.services import run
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


def test_version_1_data_works_with_what_later_versions_add(server, database, monkeypatch):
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
            query = "SELECT request_id, group_id, length, mean_logprob, step FROM rollouts"
            assert upgraded.sql(query).rows == [("old", "old", 1, -0.5, None)]
            for name, problem in (("old", "another request_time"), ("deleted", "was deleted")):
                with pytest.raises(InvalidRequestError, match=problem):
                    upgraded.write(batch(name, values(1, 1), time=Timestamp(seconds=5)))


def test_version_2_records_become_rollouts_also_if_an_old_replica_writes_them_later(server, database, monkeypatch):
    def write_as_version_2(request_id):
        header = record(request_id, 2, session_id="s").SerializeToString()
        sql.command(
            "INSERT INTO requests (request_id, request_time, session_id, token_ids, prompt_length, logprobs, adapter, "
            f"finish_reason, weight_versions, header) VALUES ('{request_id}', 1800000000, 's', [5, 6, 7], 1, [-1, -2], "
            f"'lora', 'stop', [('a', 0, 1), ('b', 1, 2)], unhex('{header.hex()}'))"
        )

    with monkeypatch.context() as earlier:
        earlier.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:2])
        start(server, database)
    query = "SELECT request_id, scores['reward'], session_id, adapter, length, finish_reason, weight_versions, "
    query += "mean_logprob FROM rollouts ORDER BY request_id"
    alike = ("s", "lora", 2, "stop", ["a", "b"], -1.5)
    with closing(server.client(database)) as sql:
        write_as_version_2("before")
        with open_server(server.config(database)) as store:
            assert sql.query(query).result_rows == [("before", 0, *alike)]
            with service(server.config(database)) as upgraded:
                upgraded.annotate(["before", "late"], reward=[1, 2], wait=0)
                write_as_version_2("late")
                run(sweeps.add_missing_rollouts(store))
                assert upgraded.sql(query).rows == [("before", 1, *alike), ("late", 2, *alike)]
                old = upgraded.request("before")
                assert (old.scores, old.labels, old.group_id, old.token_texts) == ({"reward": 1}, {}, "before", [])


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
