"""Rewards and samples stay until the trainer has them."""

import logging
import sqlite3
import time
from types import SimpleNamespace

import pytest
import redis

from rolltap.client import NotFoundError, UnavailableError
from rolltap.router.store import sqlite_sessions
from rolltap.serving.monitoring.config import MonitoringConfig
from tests.router.sessions.script import converse, user
from tests.serving.monitoring.harness import Scrape
from tests.support.services import eventually
from tests.support.valkey import valkey


@pytest.fixture(params=["sqlite", "valkey"])
def store(request):
    return request.getfixturevalue("own_valkey_url") if request.param == "valkey" else None


def listed(client):
    return {info.id for info in client.sessions()}


@pytest.mark.parametrize("note", [{"reward": 1}, {"metadata": {"judge": "ok"}}])
def test_an_annotated_turn_is_not_dropped_as_a_retry(client, note):
    session = client.create_session()
    first, _, third = (session.chat([user("Hi")]).rollout.request_id for _ in range(3))
    session.annotate(request_id=first, **note)
    kept, last = session.samples()
    assert [kept.turns[0].request_id, last.turns[0].request_id] == [first, third]
    assert (kept.reward, kept.metadata, last.reward) == (note.get("reward"), note.get("metadata", {}), None)
    assert kept.loss_mask.sum() == last.loss_mask.sum() > 0


def test_a_training_session_expires_only_after_its_samples_were_fetched(replica, store, caplog):
    caplog.set_level(logging.INFO, "rolltap")
    client = replica(store=store, session_ttl=1, monitoring=MonitoringConfig(metrics_port=0))
    unfetched, rewarded_since, fetched = (client.create_session() for _ in range(3))
    for session in (unfetched, rewarded_since, fetched):
        converse(session, 1)
    rewarded_since.samples()
    rewarded_since.annotate(reward=1)
    fetched.samples()
    evaluation = client.create_session(evaluation=True)

    eventually(lambda: not listed(client) & {fetched.id, evaluation.id})
    assert listed(client) == {unfetched.id, rewarded_since.id}
    for _ in range(2):  # before the sweep, as a rule, and then after it
        for call in (fetched.samples, fetched.delete, evaluation.info):
            with pytest.raises(NotFoundError, match=r"expired at 20\d\d-"):
                call()
        eventually(lambda: "rolltap_router_sessions_expired_total 2" in Scrape(client.address.metrics).text)
    assert {f"session {fetched.id} expired", f"session {evaluation.id} expired"} <= {*caplog.messages}
    assert [sample.reward for sample in rewarded_since.samples()] == [1]
    unfetched.delete()
    with pytest.raises(NotFoundError, match="unknown, or was deleted"):
        unfetched.info()


def test_an_operator_may_let_unfetched_sessions_expire(replica, store, caplog):
    session = replica(store=store, unfetched_session_ttl=1).create_session()
    eventually(lambda: f"session {session.id} expired with samples that nobody fetched" in caplog.messages)
    with pytest.raises(NotFoundError, match="expired"):
        session.samples()


def test_a_clock_that_jumps_takes_no_reward(client, monkeypatch):
    session = client.create_session()
    converse(session, 1)
    session.annotate(reward=0.5)
    monkeypatch.setattr(sqlite_sessions, "time", SimpleNamespace(time=lambda: time.time() + 400 * 86_400))
    assert [sample.reward for sample in session.samples()] == [0.5]


def test_a_full_valkey_still_reads_deletes_and_notes_a_lost_turn(replica, tmp_path):
    with valkey(tmp_path / "server") as url, redis.Redis.from_url(url) as server:
        session = replica(store=url, session_ttl=600).create_session(evaluation=True)
        messages, _ = converse(session, 1)
        client = replica(store=url)  # its longer time to live makes the next read renew the session
        training = client.create_session()
        converse(training, 1)
        server.config_set("maxmemory", 1)

        assert [len(each.samples()) for each in (client.session(session.id), training)] == [1, 1]
        for refused in (client.create_session, lambda: training.chat([*messages, user("On")])):
            with pytest.raises(UnavailableError, match="memory"):
                refused()
        assert [sample.aborted for sample in training.samples()] == [True]
        client.pause()
        client.resume()
        training.delete()
        assert listed(client) == {session.id}


def test_a_sqlite_file_that_takes_no_writes_still_gives_samples(replica, tmp_path):
    session = replica(session_ttl=600).create_session(evaluation=True)
    converse(session, 1)
    client = replica()
    with sqlite3.connect(tmp_path / "sessions/sessions.sqlite") as db:
        db.execute("CREATE TRIGGER full BEFORE UPDATE ON sessions BEGIN SELECT RAISE(FAIL, 'disk is full'); END")
    assert len(client.session(session.id).samples()) == 1
