"""A write is stored and readable, or it is refused. Each replica of the service decides the same."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.errors import error
from rolltap.client import InvalidRequestError, NotFoundError
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.write import deletion, sweeps
from rolltap.telemetry.write.admission import Admission
from rolltap.telemetry.write.commits import Committer
from rolltap.v1.telemetry_pb2 import Series, WriteRequest
from tests.support.services import eventually, run
from tests.telemetry.clickhouse.harness import service, stored_ids
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, values

OLD, NEW = values(3, 4), values(5, 4, seed=1)


def now():
    time = Timestamp()
    time.GetCurrentTime()
    return time


def write(replica, name, rows, time, **fields):
    replica.write(batch(name, rows, time=time), records=[record(name, len(rows), request_time=time, **fields)])


def routed(name, **origin):
    """The arguments of a write from a router and its worker."""
    rows = batch(name, OLD)
    rows.segments[0].origin.CopyFrom((ended := record(name, 3, origin=origin)).origin)
    return {"rows": rows, "record": ended}


@pytest.fixture
def other(server, database, replica):
    """A second replica, which knows only what a restarted service would."""
    with service(server.config(database)) as running:
        yield running


def test_an_id_is_bound_to_its_request_until_that_is_deleted(replica, other, store):
    first = now()
    write(replica, "ex", OLD, first)
    replica.write(batch("no record", OLD, time=first))
    write(other, "ex", OLD, first)
    for name in ("ex", "no record"):
        with pytest.raises(InvalidRequestError, match="another request_time; delete it") as refusal:
            other.write(batch("innocent", OLD), batch(name, NEW, time=now()))
        assert refusal.value.field == "batches[1].segments[0].request_id"
    with pytest.raises(InvalidRequestError, match="differs from another"):
        replica.write(batch("two", OLD, time=first), records=[record("two", 3)])
    assert_same_bits(other.read("ex", HOOK, 0), OLD)

    replica.delete(["ex"])
    with pytest.raises(InvalidRequestError, match="was deleted"):
        write(other, "ex", OLD, first)
    write(other, "ex", NEW, now())
    run(sweeps.purge(store, 0))
    with pytest.raises(InvalidRequestError, match=r"was deleted|another request_time"):
        write(replica, "ex", OLD, first)
    assert_same_bits(replica.read("ex", HOOK, 0), NEW)
    assert replica.sql("SELECT count() FROM norms WHERE request_id = 'ex'").rows == [(5,)]


def test_a_sweep_that_has_read_its_notes_spares_a_new_use_of_their_ids(replica, store):
    write(replica, "ex", OLD, now())
    replica.delete(["ex"])
    write(replica, "ex", NEW, now())
    run(deletion.erase(store, {"ex"}))
    assert_same_bits(replica.read("ex", HOOK, 0), NEW)


def test_a_deleted_id_is_not_free_while_its_rows_are_shared(replica):
    replica.write_pair("owner", "sharer", now())
    replica.delete(["owner"])
    with pytest.raises(InvalidRequestError, match="still share its rows"):
        write(replica, "owner", NEW, now())
    replica.assert_shares("sharer")


def test_a_finished_request_takes_a_new_series_only_with_a_record_that_lists_it(replica, other):
    replica.write(batch("r", OLD[:2]), records=[record("r", 3)])
    for rows in (batch("r", OLD, hook="z"), batch("r", OLD, layer=1), batch("r", OLD, 3)):
        with pytest.raises(InvalidRequestError, match="has ended, and its record lacks these rows"):
            other.write(rows)
    for contradiction in (record("r", 3, hook="z"), record("r", 3, model="other"), record("r", 2)):
        with pytest.raises(InvalidRequestError, match="has another record"):
            other.write(records=[contradiction])
    both = [Series(hook=hook, layers=[0], end=3) for hook in (HOOK, "z")]
    other.write(batch("r", OLD[2:], 2), batch("r", -OLD, hook="z"), records=[record("r", 3, series=both)])
    assert_same_bits(replica.read("r", HOOK, 0), OLD)
    assert_same_bits(replica.read("r", "z", 0), -OLD)


def test_a_late_turn_of_a_deleted_session_goes_with_its_rows(replica, other, sql):
    began = now()
    replica.write(batch("late", OLD, time=began))
    replica.delete(session_id="s")
    with pytest.raises(InvalidRequestError, match="was deleted"):
        other.write(records=[record("late", 3, request_time=began, session_id="s")])
    assert stored_ids(sql) == {"deletions": {"late"}}
    write(other, "later", NEW, now(), session_id="s")
    assert_same_bits(replica.read("later", HOOK, 0), NEW)


@pytest.fixture
def delete_inside_commit(other, monkeypatch):
    """Starts a write, deletes its request once it is admitted, and lets its inserts go on after `meanwhile(call)`."""
    admitted, deleted, insert = threading.Event(), threading.Event(), Store.insert

    async def held(self, table, columns, pieces):
        if table == "activations":
            admitted.set()
            await asyncio.to_thread(deleted.wait)
        await insert(self, table, columns, pieces)

    def race(start, meanwhile=lambda call: None):
        call = start()
        eventually(admitted.is_set)
        try:
            other.delete(["r"])
            meanwhile(call)
        finally:
            deleted.set()
        return call

    monkeypatch.setattr(Store, "insert", held)
    return race


def test_a_deletion_that_falls_inside_a_commit_is_not_missed(replica, sql, delete_inside_commit):
    with ThreadPoolExecutor() as pool:
        delete_inside_commit(lambda: pool.submit(write, replica, "r", OLD, now())).result()
    assert stored_ids(sql) == {"deletions": {"r"}}


def test_a_deletion_inside_a_commit_is_finished_though_the_writer_has_gone(
    replica, sql, delete_inside_commit, monkeypatch
):
    left, inserted, commit, confirm = threading.Event(), threading.Event(), Committer.commit, Admission.confirm

    async def watched(*given):
        try:
            await commit(*given)
        finally:
            left.set()

    def leave(call):
        call.cancel()
        eventually(left.is_set)

    monkeypatch.setattr(Committer, "commit", watched)
    monkeypatch.setattr(Admission, "confirm", lambda *given: inserted.set() or confirm(*given))
    request = WriteRequest(batches=[batch("r", OLD)], records=[record("r", 3)])
    with grpc.insecure_channel(replica.address) as channel:
        send = channel.unary_unary("/rolltap.v1.TelemetryService/Write")
        delete_inside_commit(lambda: send.future(request.SerializeToString()), leave)
    eventually(inserted.is_set)
    eventually(lambda: stored_ids(sql) == {"deletions": {"r"}})


def test_a_repeated_write_erases_what_its_failed_commit_stored_after_a_deletion(
    replica, other, sql, delete_inside_commit, monkeypatch
):
    async def fail(*_):
        raise error("INTERNAL", "the replica died after its inserts")

    def send(to):
        to.write(sent["rows"], records=[sent["record"]])

    sent = routed("r", call_time={"seconds": 1})
    with ThreadPoolExecutor() as pool, monkeypatch.context() as patch:
        patch.setattr(Admission, "confirm", fail)
        assert "replica died" in str(delete_inside_commit(lambda: pool.submit(send, replica)).exception())
    assert stored_ids(sql)["requests"] == {"r"}
    send(other)
    assert stored_ids(sql) == {"deletions": {"r"}}


@pytest.mark.parametrize("order", [("early", "late"), ("late", "early")])
def test_the_latest_try_of_a_call_is_kept_whichever_arrives_first(replica, other, sql, order):
    tries = {name: routed(name, call_id="c", call_time={"seconds": at}) for at, name in enumerate(("early", "late"), 1)}
    replica.write(tries[order[0]]["rows"])
    other.write(tries[order[1]]["rows"])
    replica.write(records=[each["record"] for each in tries.values()])
    assert stored_ids(sql) == {"requests": {"late"}, "activations": {"late"}, "deletions": {"early"}}


def test_many_repeated_calls_take_about_as_many_statements_as_one(server, replica, sql):
    def statements_to_repeat(calls):
        early, late = (
            [record(f"{call} {at}", 3, origin={"call_id": call, "call_time": {"seconds": at}}) for call in calls]
            for at in (1, 2)
        )
        replica.write(records=early)
        server.refuse = (seen := []).append
        replica.write(records=late)
        return len(seen)

    calls = [f"call {number}" for number in range(100)]
    assert statements_to_repeat(calls[1:]) < 2 * statements_to_repeat(calls[:1])
    assert stored_ids(sql)["requests"] == {f"{call} 2" for call in calls}


def test_a_write_that_another_deletion_covered_does_not_wait_for_later_deletions(replica, sql, monkeypatch):
    rounds, go, settling, delete, settle = [], threading.Semaphore(0), [], deletion.delete, Admission.settle

    async def gated(store, request_ids):
        rounds.append(request_ids)
        await asyncio.to_thread(go.acquire)
        await delete(store, request_ids)

    def attempt(call, at):
        return record(f"{call}{at}", 3, origin={"call_id": call, "call_time": {"seconds": at}})

    def repeat(call):
        before, future = len(settling), pool.submit(replica.write, records=[attempt(call, 2)])
        eventually(lambda: len(settling) > before)
        return future

    replica.write(records=[attempt(call, 1) for call in "abcd"])
    monkeypatch.setattr(deletion, "delete", gated)
    monkeypatch.setattr(Admission, "settle", lambda *given, **named: settling.append(1) or settle(*given, **named))
    with ThreadPoolExecutor(4) as pool:
        try:
            repeat("a")
            eventually(lambda: rounds)
            repeat("b")
            covered = repeat("c")
            go.release()
            eventually(lambda: len(rounds) == 2)
            repeat("d")
            go.release()
            covered.result(timeout=60)
        finally:
            go.release(10)
    assert rounds == [{"a1"}, {"b1", "c1"}, {"d1"}]
    assert stored_ids(sql)["requests"] == {"a2", "b2", "c2", "d2"}


def test_in_a_session_the_stored_try_is_kept_even_if_another_began_later(replica):
    tries = [routed(f"try {at}", session_id="s", call_id="c", call_time={"seconds": at}) for at in (1, 2, 3)]
    for each in tries[:2]:
        replica.write(each["rows"], records=[each["record"]])
    replica.write(stored_turns=[tries[0]["record"].origin])
    replica.write(tries[2]["rows"], records=[tries[2]["record"]])
    assert [each.request_id for each in replica.requests()] == ["try 1"]
    assert_same_bits(replica.read("try 1", HOOK, 0), OLD)
    with pytest.raises(NotFoundError, match="was deleted"):
        replica.read("try 3", HOOK, 0, start=0, end=3)
