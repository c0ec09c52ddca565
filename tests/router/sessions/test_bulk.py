"""Listing sessions by metadata, and fetching or deleting many at once."""

import asyncio

import grpc
import pytest

from rolltap.client import AsyncClient, InvalidRequestError, NotFoundError
from rolltap.router.fronts.grpc import sessions as front
from rolltap.router.sessions import listing
from rolltap.router.store.durable import DurableStore
from rolltap.v1 import session_pb2 as pb
from rolltap.v1.session_pb2_grpc import SessionServiceStub
from tests.router.sessions.script import converse


@pytest.fixture
def stub(stack):
    return lambda client: SessionServiceStub(stack.enter_context(grpc.insecure_channel(client.address)))


def ids(client, **metadata):
    return sorted(info.id for info in client.sessions(metadata=metadata))


@pytest.mark.parametrize("store", ["sqlite", "valkey"])
def test_going_back_to_a_step(replica, request, store, stub, monkeypatch):
    monkeypatch.setattr(listing, "_SCANNED_SESSIONS", 3)
    settings = {"store": request.getfixturevalue("own_valkey_url")} if store == "valkey" else {}
    client, other = replica(**settings), replica(**settings)
    made = {
        (run, step): client.create_session(metadata={"run": run, "step": step}) for run in "ab" for step in range(20)
    }
    assert ids(other, run="a", step=7) == [made["a", 7].id]

    for metadata, count in [({"step": "7"}, 2), ({"run": '"a"'}, 20), ({}, 40)]:
        asked, pages = pb.ListSessionsRequest(metadata=metadata, page_size=2), []
        while not pages or asked.page_token:
            page = stub(other).ListSessions(asked)
            pages.append([session.id for session in page.sessions])
            asked.page_token = page.next_page_token
        found = [each for page in pages for each in page]
        assert len(found) == count and found == sorted(set(found))
        assert len(pages) >= 14 and max(map(len, pages)) <= 2

    converse(made["a", 1], 2)
    converse(made["a", 0], 1)
    later = [info.id for info in other.sessions(metadata={"run": "a"}) if info.metadata["step"] > 1]
    assert other.delete_sessions([*later, later[0], "0" * 32, "../etc"]) == 18
    assert other.delete_sessions(later) == 0
    assert (len(ids(client, run="a")), len(ids(client, run="b"))) == (2, 20)

    kept = [made["a", 1], made["a", 0]]
    samples = other.samples([session.id for session in [*kept, made["b", 0], kept[0]]])
    assert [(each.session_id, each.metadata["step"], len(each.turns)) for each in samples] == [
        (kept[0].id, 1, 2),
        (kept[1].id, 0, 1),
    ]
    for together, session in zip(samples, kept, strict=True):
        [alone] = session.samples()
        assert alone.session_id == session.id
        assert (together.token_ids == alone.token_ids).all() and (together.logprobs == alone.logprobs).all()


def test_metadata_compares_as_json(client, stub):
    values = [1, True, "1", None, [1], [True], {"a": 1, "b": "é"}, 2**63, 2**63 + 1]
    made = [client.create_session(metadata={"v": value}).id for value in values]
    client.create_session()
    assert [ids(client, v=value) for value in values] == [[each] for each in made]
    assert ids(client, v=1.0) == [made[0]]
    page = stub(client).ListSessions(pb.ListSessionsRequest(metadata={"v": '{ "b":"\\u00e9", "a":1e0 }'}))
    assert [session.id for session in page.sessions] == [made[6]]


def test_a_fetch_that_fails_marks_no_session_as_fetched(client, monkeypatch):
    released = []

    async def release(self, session_id, length):
        released.append(session_id)

    monkeypatch.setattr(DurableStore, "release", release)
    first, second = client.create_session(), client.create_session()
    converse(first, 1)
    with pytest.raises(NotFoundError, match="f" * 32):
        client.samples([first.id, "f" * 32])
    assert not released
    client.samples([first.id, second.id])
    assert released == [first.id, second.id]


def test_a_repeated_delete_gives_the_same_count(client, stub):
    request = pb.DeleteSessionsRequest(session_ids=[client.create_session().id], idempotency_key="k")
    assert [stub(client).DeleteSessions(request).deleted for _ in range(2)] == [1, 1]


def test_bad_bulk_calls_change_nothing(client, stub, monkeypatch):
    monkeypatch.setattr(front, "MAX_BULK_SESSIONS", 2)
    made = sorted(client.create_session().id for _ in range(3))
    for call in (client.samples, client.delete_sessions):
        for given in (made, [made[0], 5], None):
            with pytest.raises(InvalidRequestError, match="session_ids"):
                call(given)
    with pytest.raises(grpc.RpcError, match="session_ids"):
        list(stub(client).GetSamples(pb.GetSamplesRequest(session_id=made[0], session_ids=made[1:])))
    with pytest.raises(grpc.RpcError, match=r"metadata\[run\]"):
        stub(client).ListSessions(pb.ListSessionsRequest(metadata={"run": "not JSON"}))
    assert (client.samples([]), client.delete_sessions([]), ids(client)) == ([], 0, made)


def test_the_async_client(client):
    session = client.create_session(metadata={"run": "a"})
    converse(session, 1)

    async def calls():
        async with AsyncClient(client.address) as twin:
            [info] = [each async for each in twin.sessions(metadata={"run": "a"})]
            [sample] = await twin.samples(info.id, max_seq_len=3)
            return sample.session_id, len(sample.token_ids), await twin.delete_sessions(info.id)

    assert asyncio.run(calls()) == (session.id, 3, 1)
