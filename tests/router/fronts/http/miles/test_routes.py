import json
import time
from urllib.parse import quote

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from rolltap.router.fronts.http.miles import sample_reader
from tests.support.canned import canned_rows
from tests.support.models import tiny_tokenizer

REPLAY = {"routed_experts": True, "indexer_topk": True, "sampling_mask": "selected", "top_k": 5, "top_logprobs": 3}
DTYPES = {"tokens": np.int64, "loss_mask": np.uint8, "rollout_log_probs": np.float64}


def user(text):
    return {"role": "user", "content": text}


def talk(session, *questions):
    messages = []
    for question in questions:
        messages.append(user(question))
        messages.append(session.chat(messages).message)
    return messages


def fetch(client, session, **body):
    reply = client.http.post(f"/sessions/{session.id}/samples", json=body)
    assert reply.status_code == 200, reply.text
    tensors = safetensors.numpy.load(reply.content)
    return tensors, json.loads(tensors.pop("_samples_meta").tobytes())


def check(tensors, meta, index, sample, end=None):
    start, end = sample.turns[0].start, end or len(sample.token_ids)
    expected = sample.token_ids[:end], sample.loss_mask[start:end], sample.logprobs[start:end]
    for (name, dtype), values in zip(DTYPES.items(), expected, strict=True):
        assert_array_equal(tensors[f"{name}.{index}"], values.astype(dtype), strict=True)
    if sample.routed_experts is not None:
        for name in ("rollout_routed_experts", "rollout_indexer_topk"):
            assert_array_equal(tensors[f"{name}.{index}"], canned_rows(sample.token_ids[: end - 1]), strict=True)
    assert meta["samples"][index]["response_length"] == end - start
    assert meta["samples"][index]["response"] == tiny_tokenizer().decode(sample.token_ids[start:end].tolist())


def test_a_bad_body_makes_no_session(client):
    for body in [{"evalution": True}, {"evaluation": "yes"}, {"evaluation": 1}, {"top_k": 1 << 40}, {"top_p": 2}]:
        reply = client.http.post("/sessions", json=body)
        assert reply.status_code == 400
        assert next(iter(body)) in reply.json()["error"]
    assert not list(client.sessions())


def test_settings_reach_the_turns(client, worker):
    assert not client.session(client.http.post("/sessions").json()["session_id"]).info().evaluation
    body = {"evaluation": True, "temperature": 2, "top_p": 0.5, "top_k": 7, "extend_after_length": True}
    first, again = (client.http.post("/sessions", json=body, headers={"Idempotency-Key": "k"}) for _ in range(2))
    assert first.json() == again.json()
    session = client.session(first.json()["session_id"])
    assert session.info().evaluation
    session.chat([user("a"), session.chat([user("a")], max_tokens=2).message, user("b")])
    sampling = worker.submissions[-1].sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == (2, 0.5, 7)


def test_records_and_deleting(client):
    session, began = client.create_session(metadata={"task": 3}), time.time()
    talk(session, "a", "b")
    first, second = (turn.request_id for turn in session.turns())
    response = {"choices": [{"message": {"role": "assistant", "content": "Fine."}, "finish_reason": "stop"}]}
    records = [
        {"request_id": own, "parent_request_id": parent, "request": {"messages": [user(text)]}, "response": response}
        for own, parent, text in [(first, None, "a"), (second, first, "b")]
    ]
    path = f"/sessions/{session.id}"
    reply = client.http.get(path).json()
    assert began <= reply["records"][0].pop("timestamp") <= reply["records"][1].pop("timestamp") <= time.time()
    records = [each | {"method": "POST", "path": "/v1/chat/completions", "status_code": 200} for each in records]
    assert reply == {"session_id": session.id, "records": records, "metadata": {"task": 3}}
    assert client.http.delete(path).status_code == 204
    for reply in (client.http.delete(path), client.http.get(path), client.http.post(f"{path}/samples")):
        assert reply.status_code == 404
        assert session.id in reply.json()["error"]


def test_each_branch_is_a_sample(client):
    session = client.create_session(metadata={"task": 3})
    assert fetch(client, session)[1] == {"samples": [], "session_metadata": {"task": 3}, "empty_reason": "no_records"}
    session.chat([*talk(session, "a", "b")[:2], user("c")], max_tokens=2)
    session.annotate(reward=0.25)
    tensors, meta = fetch(client, session, max_seq_len=None)
    assert tensors.keys() == {f"{name}.{index}" for name in DTYPES for index in (0, 1)}
    for index, (sample, status) in enumerate(zip(session.samples(), ["completed", "truncated"], strict=True)):
        check(tensors, meta, index, sample)
        prompts = sum(turn.start for turn in sample.turns)
        assert (
            meta["samples"][index].items()
            >= {
                "status": status,
                "weight_versions": ["canned", "canned"],
                "prefix_cache_info": {"cached_tokens": 0, "total_prompt_tokens": prompts},
                "nulls": ["rollout_routed_experts", "rollout_indexer_topk"],
                "metadata": {"task": 3},
                "reward": 0.25,
            }.items()
        )
    _, meta = fetch(client, session, metadata={"reward": 0})
    assert [(s["reward"], s["metadata"]) for s in meta["samples"]] == [(0, {"task": 3, "reward": 0})] * 2


def test_truncation_never_ends_in_a_prompt(client):
    session = client.create_session(**REPLAY)
    talk(session, "a", "b")
    [sample] = session.samples()
    first, second = sample.turns
    tensors, meta = fetch(client, session, max_seq_len=first.start)
    assert (tensors, meta["samples"], meta["empty_reason"]) == ({}, [], "all_truncated")
    for limit, end, status, turns in [
        (first.start + 1, first.start + 1, "truncated", 1),
        (first.end, first.end, "completed", 1),
        (second.start, first.end, "completed", 1),
        (second.start + 1, second.start + 1, "truncated", 2),
        (second.end, second.end, "completed", 2),
    ]:
        tensors, meta = fetch(client, session, max_seq_len=limit, include=[])
        assert len(tensors) == 5  # neither masks nor candidates
        check(tensors, meta, 0, sample, end)
        [own] = meta["samples"]
        assert (own["status"], own["weight_versions"], own["nulls"]) == (status, ["canned"] * turns, [])


@pytest.mark.parametrize("mode", ["selected", "support"])
def test_later_fields_are_selected(client, mode):
    session = client.create_session(**REPLAY | {"sampling_mask": mode})
    talk(session, "a", "b")
    [sample] = session.samples()
    start, mask = sample.turns[0].start, sample.sampling_mask
    rows = [
        mask.ids[mask.offsets[r] : mask.offsets[r + 1]].tolist() or [sample.token_ids[r]]
        for r in range(start, len(sample.token_ids))
    ]
    tensors, meta = fetch(client, session, include=["sampling_mask", "top_logprobs", "weight_spans"])
    for name, expected in {
        "rollout_topk_token_ids": sample.top_token_ids[start:],
        "rollout_topk_log_probs": sample.top_logprobs[start:],
        "rollout_sampling_mask.ids": np.concatenate(rows).astype(np.int32),
        "rollout_sampling_mask.offsets": np.cumsum([0, *map(len, rows)]),
        # In a canned mask, a token's logprob is minus its id.
        "rollout_log_probs": -(sample.token_ids * sample.loss_mask)[start:].astype(np.float64),
    }.items():
        assert_array_equal(tensors[f"{name}.0"], expected, strict=True)
    spans = [[{"version": "canned", "abs_start": turn.start, "abs_end": turn.end}] for turn in sample.turns]
    assert meta["samples"][0]["weight_versions"] == spans

    plain = client.create_session()
    talk(plain, "a")
    assert "rollout_sampling_mask" in fetch(client, plain, include=["sampling_mask"])[1]["samples"][0]["nulls"]


def test_samples_refusals(client, monkeypatch):
    session = client.create_session()
    talk(session, "a")
    monkeypatch.setattr(sample_reader, "MAX_ARRAY_BYTES", 10)
    for body, status, word in [
        ({"max_seq_len": 0}, 400, "max_seq_len"),
        ({"include": ["x"]}, 400, "include"),
        ({}, 413, "gRPC"),
    ]:
        reply = client.http.post(f"/sessions/{session.id}/samples", json=body)
        assert reply.status_code == status
        assert word in reply.json()["error"]


@pytest.mark.parametrize("way", ["id", "url", "query"])
def test_workers_come_and_go(client, worker, canned, way):
    http, url = client.http, canned().url
    if way == "query":
        assert http.post(f"/add_worker?url={url}").status_code == 200
    else:
        assert http.post("/workers", json={"url": url, "worker_type": "regular"}).status_code == 202
    listed = {entry["url"]: entry for entry in http.get("/workers?all=true").json()["workers"]}
    assert list(listed) == http.get("/list_workers?all=true").json()["urls"] == sorted([worker.url, url])
    assert listed[url]["state"] == "serving"
    if way == "query":
        assert http.post(f"/remove_worker?url={url}").status_code == 200
    else:
        path = f"/workers/{listed[url]['id'] if way == 'id' else quote(url, safe='')}"
        assert [http.delete(path).status_code for _ in range(2)] == [202, 404]
    assert [status.url for status in client.workers()] == [worker.url]


def test_routers_agree_on_a_workers_id(client, serve, worker):
    ours, theirs = (
        router.http.get("/workers?all=true").json()["workers"][0]["id"] for router in (client, serve(worker))
    )
    assert ours == theirs


def test_bad_workers_are_refused(client, canned):
    url = canned().url
    for path, body, word in [
        ("/workers", {"url": url, "worker_type": "prefill", "bootstrap_port": 1}, "prefill"),
        ("/workers", {"url": url, "worker_type": "decode"}, "decode"),
        ("/workers", {"url": "nonsense"}, "url"),
        ("/add_worker", None, "url"),
    ]:
        reply = client.http.post(path, json=body)
        assert reply.status_code == 400
        assert word in reply.json()["error"]
    assert len(client.workers()) == 1


@pytest.mark.parametrize("asker", ["flags", "settings"])
def test_what_the_trainer_turned_on_needs_no_include(serve, worker, asker):
    if asker == "flags":
        client = serve(worker, replay=("sampling_mask",), session_top_logprobs=3)
        session = client.session(client.http.post("/sessions", json={"top_k": 5}).json()["session_id"])
    else:
        client = serve(worker)
        session = client.create_session(sampling_mask="selected", top_k=5, top_logprobs=3)
    talk(session, "a", "b")
    tensors, meta = fetch(client, session, max_seq_len=None)
    expected, described = fetch(client, session, include=["sampling_mask", "top_logprobs", "weight_spans"])
    extras = [
        "rollout_sampling_mask.ids",
        "rollout_sampling_mask.offsets",
        "rollout_topk_token_ids",
        "rollout_topk_log_probs",
    ]
    assert tensors.keys() == {f"{name}.0" for name in (*DTYPES, *extras)}
    for name, array in tensors.items():
        assert_array_equal(array, expected[name], strict=True)
    assert meta == described and meta["samples"][0]["spec_info"] == {}


def test_an_agents_own_candidates_stay_out_of_the_samples(client):
    session = client.create_session()
    session.chat([user("a")], top_logprobs=2)
    assert fetch(client, session)[0].keys() == {f"{name}.0" for name in DTYPES}


def test_in_the_support_mode_the_candidates_are_the_survivors(client):
    session = client.create_session(sampling_mask="support", top_k=5, top_logprobs=2)
    talk(session, "a", "b")
    [sample] = session.samples()
    tensors, _ = fetch(client, session)
    mask = sample.sampling_mask
    assert len(tensors["rollout_topk_token_ids.0"]) == len(sample.token_ids) - sample.turns[0].start > 0
    for row, position in enumerate(range(sample.turns[0].start, len(sample.token_ids))):
        best = slice(mask.offsets[position], mask.offsets[position + 1])
        assert tensors["rollout_topk_token_ids.0"][row].tolist() == [*mask.ids[best], -1, -1][:2]
        assert tensors["rollout_topk_log_probs.0"][row].tolist() == [*mask.logprobs[best], -np.inf, -np.inf][:2]
