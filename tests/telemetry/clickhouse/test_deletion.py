"""Deletion and retention."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date

import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap.client import NotFoundError, RolltapError, UnavailableError
from rolltap.telemetry.clickhouse import remote, statements
from rolltap.telemetry.write import sweeps
from tests.support.services import eventually, run
from tests.telemetry.clickhouse.harness import PATH, service, stored_ids
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, segment, values

ROWS = "SELECT hook, layer, token_start, token_end FROM activations FINAL WHERE request_id = {id:String} ORDER BY ALL"
REACHED = [(HOOK, 0, 0, 4), (HOOK, 0, 2, 4)]


def write(replica, name, time=None, **fields):
    time = time or Timestamp(seconds=1_800_000_000)
    records = [record(name, 3, request_time=time, **fields)]
    replica.write(batch(name, values(3, 4), time=time), records=records, drops=[segment(name, 3, 4, time=time)])


def test_shared_rows_outlive_their_request_until_nothing_points_to_them(replica, sql, store):
    owner = "o') OR 1 -- \\ %s {é:String}\0;"
    replica.write_pair(owner, "sharer")
    assert replica.delete([owner, "unknown"]) == 1
    assert replica.delete([owner]) == 0
    assert sql.query(ROWS, {"id": owner}).result_rows == REACHED
    run(sweeps.purge(store, 0))
    replica.assert_shares("sharer")
    with pytest.raises(NotFoundError, match="no record"):
        replica.request(owner)
    with pytest.raises(NotFoundError, match="was deleted"):
        replica.read(owner, HOOK, 0, start=0, end=4, wait=3600)

    assert replica.delete(["sharer"]) == 1
    run(sweeps.purge(store, 0))
    assert stored_ids(sql) == {}


def test_a_session_goes_whole_and_alone(replica, sql, monkeypatch):
    monkeypatch.setattr(statements, "LIST_BYTES", 16)
    for name, session in {"a": "s'1", "b": "s'1", "c": "s2", "d": "", "e": ""}.items():
        write(replica, name, session_id=session)
    assert replica.delete(["e"], session_id="s'1") == 3
    kept = {table: {"c", "d"} for table in ("requests", "activations", "drops")}
    assert stored_ids(sql) == {**kept, "deletions": {"a", "b", "e"}}
    assert_same_bits(replica.read("c", HOOK, 0), values(3, 4))

    for arguments, field in [
        ({}, "request_ids"),
        ({"request_ids": "c"}, "request_ids"),
        ({"request_ids": [1]}, "request_ids"),
        ({"request_ids": ["c"] * 1001}, "request_ids"),
        ({"request_ids": ["c", ""]}, "request_ids[1]"),
        ({"session_id": "s" * 257}, "session_id"),
    ]:
        with pytest.raises(RolltapError) as failure:
            replica.delete(**arguments)
        assert (failure.value.reason, failure.value.field) == ("INVALID_FIELD", field)
    assert replica.request("c").session_id == "s2"


def test_a_sweep_finishes_a_failed_deletion(server, replica, sql, store):
    write(replica, "cut", session_id="s")
    server.refuse = lambda statement: "Code: 243." if "DELETE" in statement and "activations" in statement else None
    with pytest.raises(UnavailableError):
        replica.delete(session_id="s")
    server.refuse = lambda statement: None
    run(sweeps.purge(store, 3600))
    assert stored_ids(sql) == {"deletions": {"cut"}}


@pytest.mark.clickhouse
def test_a_deletion_may_outlast_the_connections_timeout(server, database, monkeypatch):
    def on_every_node(statement):
        for node in server.nodes:
            with closing(node.client()) as client:
                client.command(statement)

    def polled():
        return any(statement.startswith("SELECT 1 FROM activations") for statement in seen)

    seen = []
    monkeypatch.setattr(remote, "_TIMEOUT", 10)
    with service(server.config(database)) as replica, ThreadPoolExecutor() as threads:
        replica.write(batch("slow", values(3, 4)), batch("kept", values(3, 4)))
        server.refuse, table = seen.append, f"{database}.activations{'_local' if server.cluster else ''}"
        on_every_node(f"SYSTEM STOP MERGES {table}")  # which also stops mutations
        deleting = threads.submit(replica.delete, ["slow"])
        eventually(lambda: deleting.done() or polled())
        on_every_node(f"SYSTEM START MERGES {table}")
        deleting.result()
        assert polled()
        assert replica.sql("SELECT request_id FROM activations").rows == [("kept",)]


@pytest.mark.parametrize("list_bytes", [statements.LIST_BYTES, pytest.param(200, marks=pytest.mark.slow)])
def test_retention_spares_later_days_and_what_they_point_to(replica, sql, store, monkeypatch, list_bytes):
    monkeypatch.setattr(statements, "LIST_BYTES", list_bytes)
    first, last_second, midnight = (Timestamp(seconds=at) for at in (0, 2 * 86_400 - 1, 2 * 86_400))
    owners = {letter * 120 for letter in "bd"}
    replica.write_pair("older", "old", first, last_second)
    for owner in owners:
        replica.write_pair(owner, owner[0], last_second, midnight)
    replica.write(*(batch(name, values(3, 4), time=last_second) for name in ("a", "cc", "e")))
    write(replica, "new", midnight)

    run(sweeps.expire(store, date(1970, 1, 3)))
    run(sweeps.purge(store, 0))
    kept = {*owners, "new"}
    assert stored_ids(sql) == {"requests": {"b", "d", "new"}, "activations": kept, "drops": kept, "deletions": owners}
    for owner in owners:
        assert sql.query(ROWS, {"id": owner}).result_rows == REACHED
        replica.assert_shares(owner[0])

    run(sweeps.expire(store, date(1970, 1, 4)))
    run(sweeps.purge(store, 0))
    assert stored_ids(sql) == {}


def test_links_keep_a_whole_path_through_deletion_and_retention(replica, sql, store):
    ids = replica.write_turns("s", [Timestamp(seconds=day * 86_400) for day in (0, 0, 1, 2, 3, 3)])
    replica.delete([ids[3], ids[5]])
    run(sweeps.expire(store, date(1970, 1, 3)))
    run(sweeps.purge(store, 0))
    assert_same_bits(replica.read(ids[4], HOOK, 0), PATH[:10])
    kept = {"requests": {ids[4]}, "activations": {*ids[:5]}, "deletions": {*ids[:4]}, "links": {*ids[1:5]}}
    assert stored_ids(sql) == kept
    assert sql.query("SELECT request_id FROM activations WHERE hook = 'z'").result_rows == [(ids[4],)]
    replica.delete(session_id="s")
    run(sweeps.purge(store, 0))
    assert stored_ids(sql) == {}


def test_retention_is_off_unless_set(server, database, replica, sql):
    now = Timestamp()
    now.GetCurrentTime()
    write(replica, "old", Timestamp(seconds=now.seconds - 3 * 86_400))
    write(replica, "new", Timestamp(seconds=now.seconds - 86_000))
    seen = []
    server.refuse = seen.append
    with service(server.config(database)):
        eventually(lambda: any("FROM deletions" in statement for statement in seen))
    assert stored_ids(sql)["activations"] == {"old", "new"}
    with service(server.config(database), retention_days=2):
        eventually(lambda: all(ids == {"new"} for ids in stored_ids(sql).values()))
    assert_same_bits(replica.read("new", HOOK, 0), values(3, 4))


def test_scores_expire_on_the_day_that_their_record_does(replica, sql, store):
    def kept():
        logged = {request_id for (request_id,) in sql.query("SELECT request_id FROM score_log").result_rows}
        return logged, dict(replica.sql("SELECT request_id, scores['reward'] FROM rollouts").rows)

    past, future = Timestamp(seconds=10**9), Timestamp(seconds=4 * 10**9)  # in 2001 and 2096
    replica.annotate(["early past", "early future", "typo"], reward=[1, 2, 3], wait=0)
    replica.write(session_scores=[{"session_id": "s", "name": "reward", "value": 5, "time": past}])
    times = {"early past": past, "past": past, "early future": future, "turn": future}
    replica.write(records=[record(k, 1, request_time=v, session_id="s" * (k == "turn")) for k, v in times.items()])
    replica.annotate("past", reward=4)
    run(sweeps.expire(store, date(2002, 1, 1)))
    assert kept() == ({"early future", "typo", "turn", ""}, {"early future": 2, "turn": 5})
    run(sweeps.expire(store, date(2090, 1, 1)))
    replica.annotate("early future", other=0)
    replica.write(records=[record("next turn", 1, request_time=future, session_id="s")])
    assert kept() == ({"early future", "turn", "next turn"}, {"early future": 2, "turn": 5, "next turn": 5})
