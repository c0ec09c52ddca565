"""The header X-Session-ID, in place of a session's prefix."""

import pytest

from tests.router.fronts.http.wire import ROUTES, refusal_of
from tests.router.sessions.script import trained, user

UNKNOWN = "0" * 32


def send(client, route, *named, prefix=""):
    path, body = ROUTES[route]
    return client.http.post(prefix + path, json=body, headers=[("X-Session-ID", each) for each in named])


def test_the_header_gives_the_sample_that_the_prefix_gives(client):
    by_header, by_path = client.create_session(), client.create_session()
    for agent in (
        client.openai.with_options(default_headers={"X-Session-ID": by_header.id}),
        client.openai.with_options(base_url=f"{client.url}/sessions/{by_path.id}/v1"),
    ):
        first = agent.chat.completions.create(model="any", messages=[user("Hi")]).choices[0].message
        history = [user("Hi"), {"role": "assistant", "content": first.content}, user("Go on")]
        assert list(agent.responses.create(model="any", input=history, stream=True))[-1].type == "response.completed"
    [one], [other] = by_header.samples(), by_path.samples()
    assert trained(one) == trained(other) and len(one.turns) == 2
    assert one.token_ids.tolist() == other.token_ids.tolist()


def test_a_header_that_names_no_session_is_refused(client, worker):
    for response in (send(client, "chat", UNKNOWN), client.http.get("/v1/models", headers={"x-session-id": UNKNOWN})):
        assert response.status_code == 404 and UNKNOWN in response.json()["error"]["message"]
    for named in ([""], [client.create_session().id, UNKNOWN]):
        assert "X-Session-ID" in refusal_of(send(client, "chat", *named))
    assert not worker.submissions


def test_the_path_wins_and_a_models_prefix_takes_the_header(serve, worker):
    client = serve(worker, model_name="policy")
    first, second = client.create_session(), client.create_session()
    send(client, "chat", second.id, prefix=f"/sessions/{first.id}")
    assert (len(first.turns()), len(second.turns())) == (1, 0)
    send(client, "chat", second.id, prefix="/models/policy")
    assert (len(first.turns()), len(second.turns())) == (1, 1)


@pytest.mark.parametrize("route", ["completions", "generate"])
def test_a_trainers_hint_for_routing_passes(client, route):
    assert send(client, route, UNKNOWN).status_code == 200


def test_a_router_can_ignore_the_header(serve, worker):
    assert send(serve(worker, ignore_session_header=True), "chat", UNKNOWN).status_code == 200


def test_a_text_completion_does_not_slip_past_its_session(client):
    assert "X-Session-ID" in refusal_of(send(client, "completions", client.create_session().id))
