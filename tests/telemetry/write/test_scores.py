"""Scores reach a request's record, its summary and its row in `rollouts`, whenever they come."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.tensors import to_tensor
from rolltap.client import InvalidRequestError, _scores
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.write import deletion
from rolltap.telemetry.write import scores as score_writes
from rolltap.v1.telemetry_pb2 import SessionScore, WriteRequest, WriteScoresRequest
from tests.telemetry.messages import record


@pytest.fixture
def scores(store):
    """Reads a request's scores in all three ways, which must agree."""

    def read(request_id):
        [(in_view,)] = store.sql("SELECT scores FROM rollouts WHERE request_id = {id:String}", {"id": request_id})
        [summary] = store.requests(labels={"id": request_id})
        assert store.request(request_id).scores == summary.scores == dict(in_view)
        return dict(in_view)

    return read


def labelled(request_id, **fields):
    return record(request_id, 2, labels={"id": request_id}, **fields)


def reward(session_id, value, seconds, request_id=""):
    time = Timestamp(seconds=seconds)
    return SessionScore(session_id=session_id, request_id=request_id, name="reward", value=value, time=time)


def test_the_latest_value_of_each_name_wins_before_or_after_the_record(store, write, scores, name):
    early, late = ids = [f"{name}a", f"{name}b"]
    write(records=[labelled(late)])
    assert store.annotate(ids, reward=[9, 8], solved=[True, False], wait=0) == [early]
    store.annotate(ids, reward=[0.1, -2], wait=0)
    write(records=[labelled(early)])
    assert [scores(each) for each in ids] == [{"reward": 0.1, "solved": 1}, {"reward": -2, "solved": 0}]
    assert store.annotate(early, reward=0) == []
    write(records=[labelled(late), labelled(early, attempt_ends=[1], workers=["a", "b"])])  # resent, and replaced
    assert [scores(each) for each in ids] == [{"reward": 0, "solved": 1}, {"reward": -2, "solved": 0}]


def test_a_repeated_call_does_not_undo_a_newer_value(store, stub, write, scores, name):
    write(records=[labelled(name)])
    call = WriteScoresRequest(request_ids=[name], scores={"reward": to_tensor(np.ones(1))}, idempotency_key="key")
    stub.WriteScores(call)
    store.annotate(name, reward=2)
    stub.WriteScores(call)
    assert scores(name) == {"reward": 2}


def test_a_later_call_wins_on_a_replica_whose_clock_is_behind(store, write, scores, name, monkeypatch):
    write(records=[labelled(name)])
    store.annotate(name, reward=1)
    monkeypatch.setattr(score_writes, "time", type("Behind", (), {"time_ns": lambda: 10**18}))
    store.annotate(name, reward=0)
    assert scores(name) == {"reward": 0}


def test_scores_and_records_that_race_all_meet(store, write, name):
    ids = [f"{name}{index}" for index in range(6)]
    with ThreadPoolExecutor(4) as threads:
        calls = [
            call
            for each in ids
            for call in (
                threads.submit(store.annotate, each, a=1, wait=0),
                threads.submit(write, records=[labelled(each)]),
                threads.submit(store.annotate, each, b=2, wait=0),
            )
        ]
    [call.result() for call in calls]
    found = store.sql("SELECT scores FROM rollouts WHERE request_id IN {ids:Array(String)}", {"ids": ids})
    assert list(map(dict, found.column("scores"))) == [{"a": 1, "b": 2}] * len(ids)


def test_a_sessions_reward_reaches_every_turn_and_yields_to_narrower_ones(store, stub, write, scores, name):
    first, second, later, stranger = (f"{name}{turn}" for turn in range(4))
    write(records=[labelled(first, session_id=name), labelled(second, session_id=name), labelled(stranger)])
    stub.Write(WriteRequest(session_scores=[reward(name, 5, 20), reward(name, 7, 1, second)]))
    stub.Write(WriteRequest(session_scores=[reward(name, 6, 10)]))  # older, though it arrives later
    write(records=[labelled(later, session_id=name)])
    assert [scores(each).get("reward") for each in (first, second, later, stranger)] == [5, 7, 5, None]
    store.annotate(first, reward=1)
    stub.Write(WriteRequest(session_scores=[reward(name, 4, 30), reward(name, 3, 40, first)]))
    assert [scores(each).get("reward") for each in (first, second, later)] == [1, 7, 4]


def test_a_turn_gets_no_copy_of_the_rewards_that_its_session_has_replaced(stub, write, scores, sql, name):
    stub.Write(WriteRequest(session_scores=[reward(name, -second, second) for second in (1, 3, 2)]))
    write(records=[labelled(name, session_id=name)])
    assert scores(name) == {"reward": -3}
    assert sql.query(f"SELECT value FROM score_log WHERE request_id = '{name}'").result_rows == [(-3,)]


def test_scores_are_deleted_with_their_request_or_session(store, stub, write, scores, sql, name):
    alone, turn, unborn = (f"{name}{each}" for each in "abc")
    write(records=[labelled(alone), labelled(turn, session_id=name)])
    store.annotate([alone, turn, unborn], reward=[1, 2, 3], wait=0)
    rewards = WriteRequest(session_scores=[reward(name, 5, 20), reward(name, 5, 20, f"{name}d")])
    stub.Write(rewards)
    store.delete([alone, unborn], session_id=name)
    stub.Write(rewards)
    assert store.annotate([alone], reward=[4], wait=0) == [alone]
    assert sql.query(f"SELECT * FROM score_log WHERE request_id LIKE '{name}%' OR session_id = '{name}'").row_count == 0
    assert store.sql(f"SELECT * FROM rollouts WHERE request_id LIKE '{name}%'").rows == []


def test_a_deletion_in_the_middle_of_a_scores_commit_leaves_nothing(store, write, sql, name, monkeypatch):
    def delete_then_encode(*arguments):
        store.delete([name])
        return encode(*arguments)

    write(records=[labelled(name)])
    encode = score_writes._encode
    monkeypatch.setattr(score_writes, "_encode", delete_then_encode)
    store.annotate(name, reward=1)
    assert sql.query(f"SELECT * FROM score_log WHERE request_id = '{name}'").row_count == 0


def test_an_id_without_a_record_is_returned_and_logged_unless_its_record_comes_in_time(store, write, name, caplog):
    threading.Timer(0.2, write, kwargs={"records": [labelled(name)]}).start()
    assert store.annotate(name, reward=1, wait=60) == []
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert store.annotate([name, f"{name}typo"], reward=[1, 2], wait=0.05) == [f"{name}typo"]
    assert f"1 of the 2 annotated requests have no record, such as '{name}typo'" in caplog.text


def test_values_may_be_numpy_or_torch_and_are_sent_in_several_calls(store, write, scores, name, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(_scores, "IDS_PER_CALL", 2)
    ids = np.array([f"{name}{index}" for index in range(3)])
    write(records=[labelled(each) for each in ids[1:]])
    given = {
        "graph": torch.tensor([1, 2, 0.5], dtype=torch.bfloat16, requires_grad=True),
        "scalars": [torch.tensor(1), 2, torch.tensor(0.25, requires_grad=True)],
        "mask": np.array([False, False, True]),
        "half": np.array([1, 2, 3], ml_dtypes.bfloat16),
        "it's 100% {odd}": (each / 3 for each in range(3)),
    }
    assert store.annotate(ids, **given, wait=0) == [ids[0]]
    assert scores(ids[2]) == {"graph": 0.5, "scalars": 0.25, "mask": 1, "half": 3, "it's 100% {odd}": 2 / 3}
    assert store.annotate([], reward=[]) == []


@pytest.mark.parametrize(
    ("ids", "given", "problem"),
    [
        (["a", "b"], {"reward": [1]}, "has 1 values for 2 request ids"),
        (["a", "b"], {"reward": 1}, r"has the shape \[\] for 2 request ids"),
        (["a", "b"], {"reward": [[1], [2]]}, r"has the shape \[2, 1\]"),
        (["a", "b"], {"reward": [1, float("nan")]}, "must be finite, but is nan for request 'b'"),
        (["a", "b"], {"reward": [1, None]}, "must be numbers or bools"),
        (["a"], {"reward": ["1"]}, "must be numbers or bools"),
        ("ab", {"reward": [1, 2]}, "is one string, but there are several values"),
        ({"a", "b"}, {"reward": [1, 2]}, "a set has no order"),
        ([object()], {"reward": [1]}, "an id is text"),
        ([""], {"reward": [1]}, r"request_ids\[0\]"),
        (["a", "a"], {"reward": [1, 2]}, "has 'a' 2 times"),
        (["a"], {}, "give 1 to 64 scores"),
        (["a"], {"n" * 129: [1]}, "name must have 1 to 128 bytes"),
        (["a"], {"reward": [1], "wait": -1}, "wait_seconds"),
    ],
)
def test_bad_scores_are_refused(store, ids, given, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        store.annotate(ids, **given)


def test_the_service_checks_scores_too_and_stores_nothing_of_a_refused_write(store, stub, name):
    with pytest.raises(grpc.RpcError, match="must be finite"):
        stub.WriteScores(WriteScoresRequest(request_ids=[name], scores={"r": to_tensor(np.array([np.inf]))}))
    with pytest.raises(grpc.RpcError, match=r"session_scores\[0\].value"):
        stub.Write(WriteRequest(records=[labelled(name)], session_scores=[reward(name, np.nan, 1)]))
    assert list(store.requests(labels={"id": name})) == []


def test_a_request_has_a_limited_number_of_names(store, write, scores, name, monkeypatch):
    monkeypatch.setattr(score_writes, "MAX_NAMES_PER_REQUEST", 2)
    write(records=[labelled(name)])
    store.annotate(name, a=1, b=2)
    with pytest.raises(InvalidRequestError, match="would have 3 scores beside reward; the most is 2"):
        store.annotate(name, a=5, c=3)
    store.annotate(name, b=4)
    assert scores(name) == {"a": 1, "b": 4}


def test_the_limit_on_names_refuses_a_whole_write_and_never_a_reward(store, stub, write, scores, name, monkeypatch):
    monkeypatch.setattr(score_writes, "MAX_NAMES_PER_REQUEST", 1)
    write(records=[labelled(name, session_id=name)])
    store.annotate(name, a=1)
    other = reward(name, 2, 1, name)
    other.name = "b"
    with pytest.raises(grpc.RpcError, match=r"session_scores: .* would have 2 scores"):
        stub.Write(WriteRequest(records=[labelled(f"{name}b")], session_scores=[other]))
    assert list(store.requests(labels={"id": f"{name}b"})) == []
    stub.Write(WriteRequest(session_scores=[reward(name, 3, 1, name)]))
    assert scores(name) == {"a": 1, "reward": 3}


def test_a_score_does_not_bring_back_the_row_of_a_request_that_is_being_deleted(store, write, name, monkeypatch):
    """The score's commit reads the row after the deletion's note, and would insert it after the row is hidden."""
    erase, insert_selected, late = deletion.erase, Store.insert_selected, []

    async def score_then_erase(service_store, request_ids):
        await asyncio.to_thread(store.annotate, name, reward=2, wait=0)
        return await erase(service_store, request_ids)

    async def noting(self, statement):
        late.append(statement)
        await insert_selected(self, statement)

    write(records=[labelled(name)])
    store.annotate(name, reward=1)
    monkeypatch.setattr(deletion, "erase", score_then_erase)
    monkeypatch.setattr(Store, "insert_selected", noting)
    assert store.delete([name]) == 1
    assert not [statement for statement in late if name in statement]


def test_scores_go_with_the_try_that_a_repeated_call_replaces(store, write, sql, name):
    def tried(request_id, seconds):
        return labelled(request_id, origin={"call_id": name, "call_time": {"seconds": seconds}})

    write(records=[tried(f"{name}first", 1)])
    store.annotate(f"{name}first", reward=1)
    write(records=[tried(f"{name}second", 2)])
    assert store.sql(f"SELECT request_id FROM rollouts WHERE request_id LIKE '{name}%'").rows == [(f"{name}second",)]
    assert sql.query(f"SELECT * FROM score_log WHERE request_id LIKE '{name}%'").row_count == 0
