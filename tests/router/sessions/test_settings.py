"""Creation, purpose and defaults."""

import json
import tracemalloc

import grpc
import pytest

from rolltap.client import InvalidRequestError, NotFoundError
from rolltap.router.request import Request
from rolltap.router.sessions.settings import with_defaults
from rolltap.router.sessions.tree_cache import TreeCache
from rolltap.router.store import open_store
from rolltap.v1.generation_pb2 import Outputs
from rolltap.v1.session_pb2 import CreateSessionRequest
from rolltap.v1.session_pb2_grpc import SessionServiceStub
from rolltap.v1.session_store_pb2 import StoredSession
from tests.router.sessions.script import converse, user

EVERYTHING = ("sampling_mask", "routed_experts", "indexer_topk")


@pytest.mark.parametrize("store", ["sqlite", "valkey"])
def test_create_get_list_delete(replica, request, store):
    settings = {"store": request.getfixturevalue("own_valkey_url")} if store == "valkey" else {}
    client, other = replica(**settings), replica(**settings)
    made = [client.create_session(evaluation=bool(index % 2), metadata={"n": [index]}) for index in range(120)]
    assert sorted(info.metadata["n"][0] for info in other.sessions()) == list(range(120))
    info = other.session(made[7].id).info()
    assert (info.id, info.evaluation, info.metadata) == (made[7].id, True, {"n": [7]})

    converse(made[7], 1)
    other.session(made[7].id).delete()
    for gone in (made[7], client.session("../../etc")):
        for call in (gone.info, gone.samples, gone.delete, gone.turns, lambda gone=gone: converse(gone, 1)):
            with pytest.raises(NotFoundError):
                call()
    assert len(list(client.sessions())) == 119


def test_a_repeated_key_makes_one_session(client):
    assert client.create_session(idempotency_key="k").id == client.create_session(idempotency_key="k").id
    with pytest.raises(InvalidRequestError, match="idempotency_key"):
        client.create_session(idempotency_key="k", evaluation=True)
    assert len(list(client.sessions())) == 1


def test_bad_settings_allocate_nothing(client):
    for settings, field in [
        ({"evalution": True}, "evalution"),
        ({"evaluation": "yes"}, "evaluation"),
        ({"n": 2}, "n"),
        ({"temperature": -1}, "sampling.temperature"),
        ({"top_logprobs": 129}, "outputs.top_logprobs"),
        ({"metadata": {"a": "x" * 300_000}}, "settings"),
        ({"routed_experts": True, "routed_experts_start": 2}, "outputs.routed_experts_start"),
        ({"engine_options": {"sampling_params": {"temperature": 2}}}, "engine_options[temperature]"),
    ]:
        with pytest.raises(InvalidRequestError) as caught:
            client.create_session(**settings)
        assert caught.value.field == field
    request = CreateSessionRequest()
    request.settings.MergeFromString(b"\x98\x06\x01")  # field 99 = 1
    with grpc.insecure_channel(client.address) as channel, pytest.raises(grpc.RpcError, match=r"settings\.99"):
        SessionServiceStub(channel).CreateSession(request)
    assert not list(client.sessions())


def test_training_and_evaluation_run_side_by_side_through_a_restart(replica, worker):
    client = replica(replay=EVERYTHING)
    training = client.create_session(temperature=0.7, top_k=5)
    evaluation = client.create_session(evaluation=True, routed_experts=True, sampling_mask="support", top_logprobs=2)
    histories = {training.id: [], evaluation.id: []}
    forced = {"sampling_mask": "selected", "indexer_topk": True, "routed_experts_start": 3}
    in_engine = {"return_routed_experts": True, "routed_experts_start_len": 3, "return_sampling_mask": True}
    for turn, each in enumerate([client, client, replica(), replica(replay=("indexer_topk",))]):
        for session, options in [
            (training, {}),
            (evaluation, {"temperature": turn / 2, "engine_options": in_engine, **forced}),
        ]:
            history = histories[session.id]
            history += [user("Hi"), each.session(session.id).chat([*history, user("Hi")], **options).message]
        sent_training, sent_evaluation = worker.submissions[-2:]
        assert (sent_training.sampling.temperature, sent_evaluation.sampling.temperature) == (0.7, turn / 2)
        assert (sent_evaluation.outputs, dict(sent_evaluation.engine_options)) == (Outputs(top_logprobs=2), {})

    [trained], [evaluated] = training.samples(), evaluation.samples()
    assert len(trained.turns) == len(evaluated.turns) == 4
    assert all(getattr(trained, name) is not None and getattr(evaluated, name) is None for name in EVERYTHING)
    assert (trained.top_logprobs, evaluated.top_logprobs.shape[1]) == (None, 2)


def test_evaluation_keeps_the_engine_options_that_are_not_replay():
    nested = json.dumps({"return_sampling_mask": True, "x": 1})
    settings = CreateSessionRequest(settings={"evaluation": True, "engine_options": {"return_indexer_topk": "true"}})
    request = with_defaults(settings.settings, Request(engine_options={"sampling_params": nested, "y": "1.50"}))
    assert request.engine_options == {"sampling_params": '{"x": 1}', "y": "1.50"}


@pytest.mark.parametrize(
    ("at_creation", "first", "refused", "field"),
    [
        ({"temperature": 0}, {}, {"temperature": 1}, "sampling.temperature"),
        ({}, {"temperature": 0.5}, {"temperature": 0.6}, "sampling.temperature"),
        ({}, {}, {"temperature": 0.6}, "sampling.temperature"),
        ({}, {"routed_experts": True}, {"routed_experts": False}, "outputs.routed_experts"),
        ({"top_k": 3}, {}, {"sampling_mask": "support"}, "outputs.sampling_mask"),
    ],
)
def test_a_training_session_keeps_what_its_start_fixed(client, worker, at_creation, first, refused, field):
    session = client.create_session(**at_creation)
    messages, _ = converse(session, 1, **first)
    with pytest.raises(InvalidRequestError) as caught:
        session.chat([*messages, user("On")], **refused)
    assert caught.value.field == field
    session.chat([*messages, user("On")])
    before, after = worker.submissions
    assert (after.sampling, after.outputs.routed_experts) == (before.sampling, before.outputs.routed_experts)


def test_a_turns_options_replace_the_defaults(client, worker):
    converse(client.create_session(stop_token_ids=[300], top_p=0.5, max_tokens=50), 1, stop_token_ids=[301], top_p=1)
    sampling = worker.submissions[0].sampling
    assert (set(sampling.stop_token_ids), sampling.top_p, sampling.max_tokens) == ({2, 301}, 1, 50)


@pytest.mark.slow
async def test_ten_thousand_idle_sessions_stay_within_the_cache_limit(tmp_path):
    header = StoredSession(settings={"metadata": {"task": json.dumps("x" * 1000)}}).SerializeToString()
    async with open_store(tmp_path, None, 3600) as store:
        trees = TreeCache(store, cache_mb=1)
        tracemalloc.start()
        for index in range(10_000):
            await store.create(f"{index:032x}", header)
            await trees.load(f"{index:032x}")
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert 0 < trees.nbytes <= 1 << 20
        assert held < 1 << 20
        assert (await trees.load(f"{0:032x}")).header == header
