"""Models that come and go: adding, removing, replicas, restarts and outages."""

import httpx2
import pytest

from rolltap.client import Client, InvalidRequestError, NotFoundError, RolltapError, UnavailableError
from rolltap.router.config import OtherModel
from rolltap.serving.process.startup import StartupError
from tests.router.sessions.script import continues, converse, user
from tests.support.canned import router
from tests.support.services import eventually
from tests.support.valkey import free_port


def said(client, model=None):
    return client.generate([[4]], model=model)[0].token_ids[0]


def ready(client):
    return [model.name for model in client.models()[1:] if not model.detail]


def status(client, name):
    body = {"model": name, "prompt": [4]}
    return httpx2.post(f"http://{client.address.http}/v1/completions", json=body, timeout=60).status_code


@pytest.mark.parametrize("kind", ["sqlite", "valkey"])
def test_replicas_and_restarts_follow_an_added_model(connect, policy, teacher, tmp_path, kind, request):
    settings = {"data_dir": tmp_path, "store": request.getfixturevalue("own_valkey_url") if kind == "valkey" else None}
    with (
        router(policy, **settings) as first,
        router(policy, **settings) as second,
        Client(first) as client,
        Client(second) as replica,
    ):
        assert client.add_worker(teacher.url, model="teacher").state == "serving"
        assert (said(client), said(client, "teacher")) == (10, 20)
        eventually(lambda: ready(replica))
        update = replica.update_weights("folder", version="t1", model="teacher")
        replica.pause(model="teacher")
    client = connect(policy, **settings)
    default, added = client.models()
    assert (default.paused, default.weight_version) == (False, "")
    assert (added.name, added.paused, added.weight_version, added.update_id) == (
        "teacher",
        True,
        "t1",
        update.update_id,
    )
    assert [[each.url for each in client.workers(model=name)] for name in (None, "teacher")] == [
        [policy.url],
        [teacher.url],
    ]


def test_a_session_keeps_its_model_on_a_replica_and_fails_where_the_model_is_missing(both, connect, policy, tmp_path):
    session = both().create_session(model="teacher")
    messages, [first] = converse(session, 1)
    again = both().session(session.id)
    reply = again.chat([*messages, user("More")], model="gpt-4o")
    assert continues(reply, first)
    assert (reply.rollout.token_ids[0], again.info().model) == (20, "teacher")
    without = connect(policy, data_dir=tmp_path, http_port=0)
    with pytest.raises(NotFoundError, match="no model 'teacher'"):
        without.session(session.id).chat(messages[:1])
    assert (status(without, "teacher"), status(without, "gpt-4o")) == (404, 200)
    assert len(without.session(session.id).samples()) == 1


def test_a_model_outlives_its_last_worker_until_it_is_removed(connect, policy, teacher, saying):
    client = connect(policy, http_port=0)
    client.add_worker(teacher.url, model="teacher")
    client.update_weights("folder", version="t1", model="teacher")
    client.remove_worker(teacher.url)
    assert (client.workers(model="teacher"), status(client, "teacher"), said(client)) == ([], 503, 10)
    client.add_worker(saying(30).url, model="teacher")
    eventually(
        lambda: [(each.state, each.weight_version) for each in client.workers(model="teacher")] == [("serving", "t1")]
    )

    for _ in range(2):
        client.remove_model("teacher")
    assert (len(client.models()), status(client, "teacher"), status(client, "gpt-4o")) == (1, 404, 200)
    client.add_worker(saying(40, vocab_size=400).url, model="teacher")
    assert (said(client, "teacher"), client.models()[1].weight_version) == (40, "")


def test_removing_a_model_fails_its_running_calls(connect, policy, teacher):
    client = connect(policy)
    client.add_worker(teacher.url, model="teacher")
    teacher.held = True
    next(pieces := client.stream([[4]], model="teacher"))
    client.remove_model("teacher")
    with pytest.raises(NotFoundError, match="'teacher' was removed"):
        list(pieces)


def test_a_model_whose_workers_are_down_holds_up_no_other(connect, policy, saying):
    port = free_port()
    client = connect(policy, other_models={"teacher": OtherModel((f"grpc://127.0.0.1:{port}",))}, http_port=0)
    assert (said(client), status(client, "teacher")) == (10, 503)
    assert [each.state for each in client.workers(model="teacher")] == ["down"]
    with pytest.raises(UnavailableError, match="'teacher' is not ready: none of its workers has answered"):
        client.pause(model="teacher")
    saying(20, port=port)
    eventually(lambda: ready(client))
    assert said(client, "teacher") == 20


def test_flags_may_name_a_tokenizer_and_leave_the_workers_for_later(connect, policy, teacher, tiny_llama):
    client = connect(policy, other_models={"teacher": OtherModel(model=tiny_llama)})
    client.add_worker(teacher.url, model="teacher")
    assert said(client, "teacher") == 20
    for name in ("teacher", "", tiny_llama):
        with pytest.raises(InvalidRequestError, match="only a model that add_worker made"):
            client.remove_model(name)


def test_a_refused_model_leaves_nothing_behind(connect, policy, teacher, saying, tmp_path, monkeypatch):
    monkeypatch.setattr("rolltap.router.catalog.catalog.MAX_OTHER_MODELS", 1)
    client = connect(policy)
    for url, name, problem in (
        (saying(5, model=str(tmp_path)).url, "teacher", "--model-option teacher:model="),
        (policy.url, "teacher", "remove it there first"),
        ("nonsense", "teacher", "give grpc://"),
        (teacher.url, "two words", "up to 128 letters"),
    ):
        with pytest.raises(InvalidRequestError, match=problem):
            client.add_worker(url, model=name)
        assert len(client.models()) == 1
    client.add_worker(teacher.url, model="teacher")
    with pytest.raises(InvalidRequestError, match="a worker of the model 'teacher'"):
        client.add_worker(teacher.url)
    with pytest.raises(InvalidRequestError, match="at most 1 models"):
        client.add_worker(saying(5).url, model="third")


def test_a_worker_that_flags_give_to_two_models_serves_neither(connect, policy, teacher):
    client = connect(policy, teacher, other_models={"teacher": OtherModel((teacher.url,))})
    for name in (None, "teacher"):
        [shared] = [each for each in client.workers(model=name) if each.url == teacher.url]
        assert (shared.state, "also a worker of the model" in shared.detail) == ("down", True)
    with pytest.raises(RolltapError):
        said(client, "teacher")


def test_a_wrong_flag_for_another_model_stops_the_start(both, teacher, tmp_path):
    with pytest.raises(StartupError, match=r"cannot serve the model 'teacher'.*missing\.jinja"):
        both(other_models={"teacher": OtherModel((teacher.url,), chat_template=tmp_path / "missing.jinja")})


def test_reset_fleet_resets_every_model(both, saying):
    first = both()
    first.add_worker(saying(30).url, model="third")
    first.pause(model="teacher")
    assert [(each.name, each.paused) for each in both(reset_fleet=True).models()[1:]] == [("teacher", False)]
    eventually(lambda: len(first.models()) == 2)
