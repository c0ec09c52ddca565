"""Labels, readouts and edits over HTTP."""

import pytest

from rolltap.client import InvalidRequestError
from rolltap.router.fronts.http.labels import LABELS_HEADER, read_header
from rolltap.serving.auth.access import Access
from tests.router.fronts.http.conftest import TOKENIZER
from tests.router.fronts.http.wire import ROUTES, ask, bodies_of, refusal_of
from tests.router.probing import probe
from tests.support.models import spell
from tests.support.services import eventually

SAID = spell(TOKENIZER, "Fine.<|im_end|>")
EVERY_ROUTE = [
    *ROUTES.values(),
    ("/v1/messages", ROUTES["chat"][1]),
    ("/inference/v1/generate", {"token_ids": [4, 5]}),
]


@pytest.fixture
def worker(probing):
    worker = probing(score=True)
    worker.script = lambda submission, _: SAID[: len(submission.scored_token_ids.data) // 4 or None]
    return worker


@pytest.fixture
def client(serve, worker, inbox):
    return serve(worker, telemetry=inbox.address)


def test_the_header_is_percent_encoded():
    labels = read_header(" run = a+b c,, n%3Dme=%C3%A9%2C%25=,empty=")
    assert labels == {"run": "a+b c", "n=me": "é,%=", "empty": ""}


@pytest.mark.parametrize(
    "header", ["run", "a=1,2", "=1", "a=1,a=1", "a=5%", "a=%zz", "a=%FF", "a=é", "a=" + "b" * 1025]
)
def test_a_malformed_header_is_refused(header):
    with pytest.raises(InvalidRequestError, match=LABELS_HEADER):
        read_header(header)


def test_every_generating_route_takes_labels_from_the_header_and_the_body(client, inbox):
    headers = [(LABELS_HEADER, "run=a"), (LABELS_HEADER, "step=1")]
    for count, (path, body) in enumerate(EVERY_ROUTE, 1):
        bodies_of(client.http.post(path, json=body | {"labels": {"step": 2.0}}, headers=headers))
        eventually(lambda count=count: len(inbox.records) == count)
        assert LABELS_HEADER in refusal_of(client.http.post(path, json=body, headers={LABELS_HEADER: "run"}))
        assert "labels[a]" in refusal_of(client.http.post(path, json=body | {"labels": {"a": [1]}}))
        for name in ("edits", "readouts"):
            assert name in refusal_of(client.http.post(path, json=body | {name: [{"hook": "resid_post"}]}))
    assert all(record.labels == {"run": "a", "step": "2"} for record in inbox.records.values())


def test_prompt_logprobs_add_no_record(client, inbox):
    bodies_of(ask(client, "generate", return_logprob=True, logprob_start_len=0, labels={"run": "a"}))
    inbox.record(client.generate([[4]], labels={"run": "a"})[0].request_id)
    assert [record.scored for record in inbox.records.values()] == [False, False]
    assert "labels" in refusal_of(ask(client, "generate", sampling_params={"max_new_tokens": 0}, labels={"a": 1}))
    assert "labels" in refusal_of(ask(client, "completions", echo=True, max_tokens=0, labels={"a": 1}))
    for route, own in (
        ("generate", {"sampling_params": {"max_new_tokens": 0}}),
        ("completions", {"echo": True, "max_tokens": 0}),
    ):
        path, body = ROUTES[route]
        assert "labels" in refusal_of(client.http.post(path, json=body | own, headers={LABELS_HEADER: "run=a"}))


def test_a_session_takes_labels_and_entropy_at_creation_and_passes_on_its_reward(client, inbox):
    body = {"labels": {"step": 3}, "readouts": ["entropy"]}
    [created] = bodies_of(client.http.post("/sessions", json=body, headers={LABELS_HEADER: "run=a"}))
    headers = {"X-Session-ID": created["session_id"], LABELS_HEADER: "agent=b"}
    [reply] = bodies_of(client.http.post(ROUTES["chat"][0], json=ROUTES["chat"][1], headers=headers))
    record = inbox.record(reply["choices"][0]["request_id"])
    assert record.labels == {"run": "a", "step": "3", "agent": "b"}
    assert record.readouts[0].maxima == [max(SAID)]
    client.http.post(f"/sessions/{created['session_id']}/annotations", json={"reward": 0.5}).raise_for_status()
    eventually(lambda: [score.value for score in inbox.scores] == [0.5])


def test_the_reward_that_miles_sends_with_its_fetch_is_a_score_only_from_an_admin(serve, worker, inbox):
    agent, admin = ({"Authorization": f"Bearer {letter * 32}"} for letter in "ab")
    http = serve(worker, telemetry=inbox.address, access=Access(token="a" * 32, admin_token="b" * 32)).http
    [created] = bodies_of(http.post("/sessions", json={"labels": {"run": "a"}}, headers=agent))
    for reward, headers in ((9, agent), ({"not": "a number"}, admin), (1, admin)):
        body = {"metadata": {"reward": reward}}
        http.post(f"/sessions/{created['session_id']}/samples", json=body, headers=headers).raise_for_status()
    eventually(lambda: [score.value for score in inbox.scores] == [1])


@pytest.mark.parametrize("stream", [False, True])
def test_entropy_comes_in_meta_info_without_the_sessions_probes(client, stream):
    session = client.create_session(readouts=[probe()])
    for route, inside in [*((route, None) for route in ROUTES), ("chat", session)]:
        last = bodies_of(ask(client, route, inside, readouts=["entropy"], stream=stream))[-1]
        holder = last["choices"][0] if "choices" in last else last.get("response", last)
        assert holder["meta_info"]["readouts"] == {"entropy": SAID}
    assert session.samples()[0].readouts.keys() == {"entropy", "p"}
